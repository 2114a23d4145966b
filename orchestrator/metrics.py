"""A model's predictions, and the one table of the metrics that score them. Importing this needs NumPy only."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

Scores = dict[str, float]
SelectionKey = tuple[float, float]


@dataclass(frozen=True)
class Predictions:
    """What a model said of each image in a set."""

    rows: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    """The probability of the predicted class, after calibration."""
    loss: np.ndarray
    """Cross-entropy, before calibration."""
    logits: np.ndarray | None = None
    """After calibration, less each image's largest, in float16. Format 1 did not store them."""

    @classmethod
    def from_logits(
        cls, rows: np.ndarray, truth: np.ndarray, logits: np.ndarray, temperature: float = 1
    ) -> Self:
        shifted = logits.astype(float) - logits.max(1, keepdims=True)
        loss = np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(truth)), truth]
        calibrated = np.maximum(shifted / temperature, np.finfo(np.float16).min)
        return cls(
            rows.astype(np.int32),
            logits.argmax(1).astype(np.int32),
            (1 / np.exp(calibrated).sum(1)).astype(np.float32),
            loss.astype(np.float32),
            calibrated.astype(np.float16),
        )


class ClassScores(NamedTuple):
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    support: np.ndarray


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """The confusion matrix. Rows are true classes."""
    counts = np.bincount(truth.astype(int) * classes + predicted, minlength=classes**2)
    return counts.reshape(classes, classes)


def class_scores(matrix: np.ndarray) -> ClassScores:
    """Each class's scores, from a confusion matrix. A class that is never predicted has a precision of 0."""
    hits, support, claimed = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    precision, recall, f1 = (hits / np.maximum(n, 0.5) for n in (claimed, support, (claimed + support) / 2))
    return ClassScores(precision, recall, f1, support)


def _macro(name: str) -> Callable[[np.ndarray, Predictions], float]:
    """The mean of a class score over the classes that the images have. Predicting any other is a miss."""

    def mean(truth: np.ndarray, said: Predictions) -> float:
        each = class_scores(confusion(truth, said.predicted, max(truth.max(), said.predicted.max()) + 1))
        return float(getattr(each, name)[each.support > 0].mean())

    return mean


@dataclass(frozen=True)
class Metric:
    label: str
    compute: Callable[[np.ndarray, Predictions], float]
    """From the true labels and the predictions."""
    selects: bool = True
    """Whether a study can choose by it. Only those are measured after every epoch."""
    lower_is_better: bool = False
    format: str = ".2%"


METRICS = {
    "accuracy": Metric("accuracy", lambda truth, said: (truth == said.predicted).mean()),
    "loss": Metric("loss", lambda _, said: said.loss.mean(dtype=float), lower_is_better=True, format=".4f"),
    "macro_precision": Metric("macro precision", _macro("precision"), selects=False),
    "macro_recall": Metric("macro recall", _macro("recall"), selects=False),
    "macro_f1": Metric("macro F1", _macro("f1")),
}
SELECTING = tuple(name for name, metric in METRICS.items() if metric.selects)
FOR_IMBALANCE = "macro_f1"
"""The metric to choose by when some classes are far larger than others."""


def scores(truth: np.ndarray, said: Predictions, names: Iterable[str] = METRICS) -> Scores:
    return {name: float(METRICS[name].compute(truth, said)) for name in names}


def selection_key(metric: str, found: Mapping[str, float]) -> SelectionKey:
    """What epochs, trials and arms are ordered by: higher is better, and ties go to the lower loss."""
    score = -found[metric] if METRICS[metric].lower_is_better else found[metric]
    return round(score, 12), -found["loss"]  # Rounded, so that float error cannot break a tie.


def score_text(metric: str, value: float) -> str:
    return format(value, METRICS[metric].format)
