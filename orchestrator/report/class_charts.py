"""The figures of the winner's test predictions: confusion matrix, ROC, precision-recall and reliability."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from orchestrator.ledger.standings import Standing
from orchestrator.metrics import CONFIDENCE_BINS, Predictions, against_rest, measurable, reliability
from orchestrator.report import chart
from orchestrator.report.chart import BLUE, COLOURS, GREY, WIDTH, Chart, clipped, label_room
from orchestrator.report.class_tables import pooled_confusion
from orchestrator.report.evidence import Evidence
from orchestrator.terminal import counted


class Curve(NamedTuple):
    """One class against the rest, at each threshold where a curve turns."""

    false_alarms: np.ndarray
    recall: np.ndarray
    precision: np.ndarray

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.recall, self.false_alarms))

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall) @ self.precision[1:])


def confusion_chart(evidence: Evidence, arm: Standing) -> Chart:
    names, matrix, note = pooled_confusion(evidence, arm)
    count = len(names)
    labels = [f"{clipped(name, 44)}  {number}" for number, name in enumerate(names, 1)]
    size, side = (9 if count <= 20 else 8), max(min(0.6 * count, 5.5), 0.2 * count)
    left = label_room(labels, size) + 0.2
    figure = Figure((max(WIDTH, left + side + 0.2), side + 0.85))
    axes = chart.place(figure, left, 0.7, side, side)
    shares = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    # A root scale keeps rare mistakes visible beside a full diagonal.
    axes.pcolormesh(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), edgecolors="#e8e8e8", linewidth=0.2)
    cell = side / count * 72
    for row, column in np.argwhere(matrix):
        text, colour = str(matrix[row, column]), "white" if shares[row, column] > 0.35 else "black"
        fitting = min(size, cell * 1.7 / len(text))
        axes.text(
            column + 0.5, row + 0.5, text, ha="center", va="center_baseline", size=fitting, color=colour
        )
    for index, label in enumerate(labels):
        axes.text(-4 / cell, index + 0.5, label, ha="right", va="center_baseline", size=size)
        axes.text(index + 0.5, count + 4 / cell, str(index + 1), ha="center", va="top", size=size)
    axes.set(
        xticks=[], yticks=[], ylim=(count, 0), xlabel="predicted class", ylabel="true class", frame_on=False
    )
    axes.yaxis.set_label_coords((0.2 - left) / side, 0.5)
    note += " The shade is the share of the row."
    return Chart("confusion", f"Confusion matrix, {arm.arm.name}", note, figure)


def probability_charts(evidence: Evidence, arm: Standing) -> Iterator[Chart]:
    """Those that the stored predictions allow, with the winner's repeats pooled."""
    repeats = [vars(said) for said in evidence.best_repeats]
    fields = [name for name in repeats[0] if all(said[name] is not None for said in repeats)]
    pooled = Predictions(**{name: np.concatenate([said[name] for said in repeats]) for name in fields})
    truth = np.tile(evidence.tested[arm.arm.id].truth, len(repeats))
    note = f"Test images, pooled over {counted(len(repeats), 'repeat')}, after calibration."
    if "auc" in measurable(truth, pooled):
        names = [evidence.images.classes[label] for label in np.unique(truth)]
        curves = dict(zip(names, (_curve(*each) for each in against_rest(truth, pooled)), strict=True))
        key = "Each class is set against the rest; AP is average precision."
        if len(curves) >= len(COLOURS):
            key += f" The {len(COLOURS) - 1} with the lowest AUC are named."
        title = f"ROC and precision-recall curves, {arm.arm.name}"
        yield Chart("roc-and-precision-recall", title, f"{note} {key}", _curves_figure(curves))
    key = f"In {CONFIDENCE_BINS} bins of confidence. Points under the diagonal are overconfident."
    yield Chart(
        "reliability", f"Reliability, {arm.arm.name}", f"{note} {key}", _reliability_figure(truth, pooled)
    )


def _curve(own: np.ndarray, probability: np.ndarray) -> Curve:
    ours, others = np.sort(probability[own]), np.sort(probability[~own])
    # Just above each of the class's own probabilities, and at it; then below all.
    thresholds = np.unique(ours)[::-1]
    thresholds = np.append(np.stack([np.nextafter(thresholds, 2), thresholds], 1), -1)
    hits, alarms = (np.append(0, len(each) - each.searchsorted(thresholds)) for each in (ours, others))
    return Curve(
        alarms / len(others),
        hits / len(ours),
        np.where(hits + alarms, hits / np.maximum(hits + alarms, 1), 1),
    )


def _curves_figure(curves: dict[str, Curve]) -> Figure:
    worst_first = sorted(curves, key=lambda name: curves[name].auc)
    named = dict(zip(worst_first, COLOURS[:-1], strict=False))
    figure, (roc, recall) = chart.panels(2, 2, height=3.6, top=0.18 * ((len(named) + 1) // 2))
    roc.plot([0, 1], [0, 1], ":", color=GREY)
    for name in reversed(worst_first):
        curve, colour = curves[name], named.get(name, "#cccccc")
        roc.plot(curve.false_alarms, curve.recall, color=colour, linewidth=1, label=name)
        recall.plot(curve.recall, curve.precision, color=colour, linewidth=1, drawstyle="steps-pre")
    roc.set(xlabel="1 − specificity", ylabel="sensitivity")
    recall.set(xlabel="recall", ylabel="precision", ylim=(-0.05, 1.05))
    areas = {name: f"AUC {curves[name].auc:.3f}, AP {curves[name].average_precision:.3f}" for name in named}
    chart.legend(figure, [(f"{clipped(name, 44)}: {areas[name]}", named[name], "", "-") for name in named], 2)
    return figure


def _reliability_figure(truth: np.ndarray, said: Predictions) -> Figure:
    confidence, accuracy, sizes = reliability(truth, said)
    figure, (diagram, counts) = chart.panels(2, 2, height=3.2, top=0)
    diagram.plot([0, 1], [0, 1], ":", color=GREY)
    diagram.plot(confidence, accuracy, "o-", color=BLUE, markersize=4, linewidth=1)
    diagram.set(xlabel="mean confidence", ylabel="accuracy")
    counts.vlines(confidence, 0, sizes, BLUE, linewidth=5)
    counts.set(xlabel="mean confidence", ylabel="predictions", xlim=diagram.get_xlim(), ylim=(0, None))
    return figure
