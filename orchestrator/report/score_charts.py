"""The figures of test scores: the ranking, and accuracy against cost."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orchestrator.report import chart
from orchestrator.report.chart import BLUE, GREY, WIDTH, Chart, clipped, label_room
from orchestrator.report.evidence import Evidence, short_name
from orchestrator.report.rows import arm_figures

RANKED_ARMS = 100


def ranking_chart(evidence: Evidence, cohort: str) -> Chart:
    arms = [
        (place, arm) for place, arm in enumerate(evidence.cohorts[cohort][:RANKED_ARMS], 1) if arm.complete
    ]
    labels = [f"{place}. " * (not evidence.study.smoke) + clipped(short_name(arm), 60) for place, arm in arms]
    tests = [evidence.tested[arm.arm.id] for _, arm in arms]
    left, height = label_room(labels, 9), 0.22 * len(arms) + 0.1
    figure = Figure((WIDTH, height + 0.8))
    axes, lines = chart.place(figure, left, 0.7, WIDTH - left - 0.3, height), np.arange(len(arms))
    means, lows, highs = np.array([test.sample.interval for test in tests]).T
    axes.axvline(means[0], color="#dddddd", zorder=0)
    axes.hlines(lines, lows, highs, BLUE)
    repeats = np.concatenate([test.sample.scores for test in tests])
    axes.plot(repeats, lines.repeat([len(test.numbers) for test in tests]), "|", color=GREY, markersize=8)
    axes.plot(means, lines, "o", color=BLUE, markersize=4)
    axes.set_yticks(lines, labels)
    axes.set(ylim=(len(arms) - 0.4, -0.6), xlabel=f"test {evidence.metric.label}")
    chart.score_axis(axes.xaxis, evidence.study.metric)
    note = "In order of validation score. A dot is the mean, a line its 95% interval, and a tick one repeat."
    name, title = evidence.file_name("ranking", cohort), f"Test {evidence.metric.label}, {cohort}"
    return Chart(name, title, note, figure, folded=cohort != next(iter(evidence.cohorts)))


def cost_chart(evidence: Evidence, cohort: str) -> Chart:
    arms = {place: arm_figures(arm) for place, arm in enumerate(evidence.cohorts[cohort], 1) if arm.complete}
    figure, both = chart.panels(2, 2, height=2.9, top=0)
    costs = (("parameters", 1e6, "parameters (millions)"), ("seconds_per_epoch", 1, "seconds per epoch"))
    for axes, (key, unit, label) in zip(both, costs, strict=True):
        points = np.array([(each[key], each["test_accuracy_mean"]) for each in arms.values()]) / (unit, 1)
        axes.plot(*points.T, "o", color=BLUE, markersize=4)
        for place, point in zip(arms, points, strict=True):
            offset = (4, 2) if place % 2 else (-4 - 4.5 * len(str(place)), 2)
            axes.annotate(str(place), point, offset, textcoords="offset points", size=8)
        axes.set(xlabel=label, ylabel="test accuracy", xlim=(0, points[:, 0].max() * 1.1 or 1), ymargin=0.15)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        chart.score_axis(axes.yaxis)
    title, note = f"Accuracy against size and speed, {cohort}", "Each arm is marked with its rank."
    return Chart(
        evidence.file_name("cost", cohort), title, note, figure, folded=cohort != next(iter(evidence.cohorts))
    )
