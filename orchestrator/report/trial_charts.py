"""The figures of validation scores: learning curves, and the score against each searched setting."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from orchestrator.ledger.records import Trial
from orchestrator.ledger.standings import Standing
from orchestrator.metrics import METRICS
from orchestrator.report import chart
from orchestrator.report.chart import BLUE, COLOURS, GREEN, GREY, ORANGE, RED, Chart, clipped
from orchestrator.report.evidence import Evidence, short_name
from orchestrator.report.rows import epoch_scores
from orchestrator.study.recipe import shown

ARMS_PER_FIGURE = 24
# The colour of each kind of curve, and the mark at its end.
KINDS = {
    "screening trial": ("#cc79a7", "."),
    "search trial": (GREY, "."),
    "pruned": (ORANGE, "x"),
    "failed": (RED, "s"),
    "unfinished": (GREEN, ">"),
    "repeat": (BLUE, "."),
}


def curve_charts(evidence: Evidence, cohort: str) -> Iterator[Chart]:
    ranked = enumerate(evidence.cohorts[cohort], 1)
    arms = [(place, arm) for place, arm in ranked if any(t.epochs for t in arm.trials)]
    for start in range(0, len(arms), ARMS_PER_FIGURE):
        figure = _curves_figure(arms[start : start + ARMS_PER_FIGURE], evidence.study.metric)
        name = evidence.file_name("curves", cohort) + (f"-{start // ARMS_PER_FIGURE + 1}" if start else "")
        note = "A panel for each arm, in order of rank. The panels of a row share one scale."
        folded = bool(start) or cohort != next(iter(evidence.cohorts))
        yield Chart(name, f"Learning curves, {cohort}" + ", continued" * bool(start), note, figure, folded)


def _curves_figure(arms: list[tuple[int, Standing]], metric: str) -> Figure:
    columns, kinds = 4 if len(arms) == 4 or len(arms) > 6 else 3, set()
    figure, grid = chart.panels(
        len(arms), columns, height=2.5 if len(arms) < 4 else 1.6, top=0.35, shared=True
    )
    for index, (axes, (place, arm)) in enumerate(zip(grid, arms, strict=True)):
        if index:
            axes.sharex(grid[0])
        if index % columns:
            axes.sharey(grid[index - index % columns])
            axes.yaxis.set_visible(False)
        axes.xaxis.set_visible(index + columns >= len(arms))
        kinds |= _draw_curves(axes, arm.trials, metric)
        axes.set_title(textwrap.fill(clipped(f"{place}. {short_name(arm)}", 62), 36), size=8.5)
        axes.set(xlabel="epoch", ylabel=f"validation {METRICS[metric].label}")
    chart.legend(figure, [(kind, *look, "-") for kind, look in KINDS.items() if kind in kinds])
    return figure


def _draw_curves(axes: Axes, trials: list[Trial], metric: str) -> set[str]:
    curves: dict[str, list[np.ndarray]] = {kind: [] for kind in KINDS}
    for trial in trials:
        if trial.epochs and trial.epochs[0].validation:
            kind = {"complete": trial.stage.noun, "running": "unfinished"}.get(trial.status, trial.status)
            points = [(epoch.epoch, epoch.validation[metric]) for epoch in trial.epochs]
            curves[kind if kind in KINDS else "search trial"].append(np.array(points, float))
    for kind, lines in curves.items():
        if lines:
            colour, mark = KINDS[kind]
            axes.add_collection(LineCollection(lines, colors=colour, linewidths=0.8))
            axes.plot(*np.array([line[-1] for line in lines]).T, mark, color=colour, markersize=4, zorder=3)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    chart.score_axis(axes.yaxis, metric)
    return {kind for kind, lines in curves.items() if lines}


def training_chart(arm: Standing) -> Chart:
    trial = arm.scored[0]
    figure, both = chart.panels(2, 2)
    epochs, parts = [epoch.epoch for epoch in trial.epochs], (("train", GREY), ("val", BLUE))
    for axes, metric in zip(both, ("accuracy", "loss"), strict=True):
        for part, colour in parts:
            axes.plot(
                epochs, [epoch_scores(e)[f"{part}_{metric}"] for e in trial.epochs], ".-", color=colour, lw=1
            )
        axes.axvline(trial.best.epoch, color=ORANGE, linestyle=":")
        axes.set(xlabel="epoch", ylabel=metric)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        chart.score_axis(axes.yaxis, metric)
    chart.legend(
        figure, [("training", GREY, ".", "-"), ("validation", BLUE, ".", "-"), ("kept", ORANGE, "", ":")]
    )
    note = f"Trial {trial.id}. Training scores are taken with augmentation and dropout on, so they can be the worse."
    return Chart("training", f"Training and validation, {arm.arm.name}", note, figure)


def search_chart(evidence: Evidence, cohort: str) -> Iterator[Chart]:
    metric = evidence.study.metric
    arms = [
        arm
        for arm in evidence.cohorts[cohort]
        if any(t.status in ("complete", "pruned") for t in arm.searches)
    ]
    if not (settings := list(dict.fromkeys(name for arm in arms for name in arm.arm.search))):
        return
    series = _series(arms)
    figure, grid = chart.panels(
        len(settings), 2 if len(settings) == 4 else 3, top=0.17 * ((len(series) + 5) // 4)
    )
    for axes, setting in zip(grid, settings, strict=True):
        choices = _setting_axis(axes, setting, arms)
        for members, colour in zip(series.values(), COLOURS, strict=False):
            trials = [trial for arm in members if setting in arm.arm.search for trial in arm.searches]
            for status, mark in (("pruned", "x"), ("complete", "o")):
                points = [_point(t, setting, choices, metric) for t in trials if t.status == status]
                axes.plot(*np.reshape(points, (-1, 2)).T, mark, color=colour, markersize=4, alpha=0.8)
        axes.set(xlabel=setting, ylabel=f"validation {METRICS[metric].label}")
        chart.score_axis(axes.yaxis, metric)
    entries = [(clipped(name, 36), colour, "s", "") for name, colour in zip(series, COLOURS, strict=False)]
    chart.legend(
        figure, [*entries, ("complete", "black", "o", ""), ("when pruned", "black", "x", "")], columns=4
    )
    note = "A cross is the score at which a trial was pruned, and is not a final one."
    name, title = evidence.file_name("search", cohort), f"Score against each searched setting, {cohort}"
    yield Chart(name, title, note, figure, folded=cohort != next(iter(evidence.cohorts)))


def _series(arms: list[Standing]) -> dict[str, list[Standing]]:
    """A colour for each arm or, where colours run out, for each value of the first compared settings."""
    compared = tuple(arms[0].arm.compared)
    for kept in range(len(compared), 0, -1):
        series: dict[str, list[Standing]] = {}
        for arm in arms:
            series.setdefault(short_name(arm, without=compared[kept:]), []).append(arm)
        if len(series) <= len(COLOURS):
            return series
    return {"all arms": arms}


def _setting_axis(axes: Axes, setting: str, arms: list[Standing]) -> list[str]:
    """Set up the axis of a searched setting. Returns its choices in order, or nothing for numbers."""
    spans = [arm.arm.search[setting] for arm in arms if setting in arm.arm.search]
    values: list[Any] = [
        v for span in spans for v in (span if isinstance(span, list) else (span["low"], span["high"]))
    ]
    if not all(type(value) in (int, float) for value in values):
        tried = [t.recipe.plain(setting) for arm in arms if setting in arm.arm.search for t in arm.searches]
        choices = sorted(set(map(shown, tried)))
        axes.set_xticks(
            range(len(choices)), [clipped(choice, max(6, 40 // len(choices))) for choice in choices]
        )
        axes.set_xlim(-0.5, len(choices) - 0.5)
        return choices
    if min(values) > 0 and max(values) >= 10 * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if max(values) > 100 * min(values) else (1, 3)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlim(min(values) / 1.2, max(values) * 1.2)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    return []


def _point(trial: Trial, setting: str, choices: list[str], metric: str) -> tuple[float, float]:
    epoch, value = trial.best if trial.status == "complete" else trial.epochs[-1], trial.recipe.plain(setting)
    return choices.index(shown(value)) if choices else value, epoch.validation[metric]
