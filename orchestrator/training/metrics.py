"""Scores from predictions. NumPy only, so that tables need no torch and workers no scikit-learn."""

from typing import NamedTuple

import numpy as np


class ClassScores(NamedTuple):
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    support: np.ndarray


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Rows are true classes."""
    return np.bincount(truth.astype(int) * classes + predicted, minlength=classes**2).reshape(
        classes, classes
    )


def class_scores(matrix: np.ndarray) -> ClassScores:
    """A class that is never predicted has a precision of 0."""
    hits, support, claimed = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    precision, recall, f1 = (
        hits / np.maximum(total, 0.5) for total in (claimed, support, (claimed + support) / 2)
    )
    return ClassScores(precision, recall, f1, support)


def scores(truth: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, float]:
    """Macro averages run over the classes that occur or are predicted, as scikit-learn's do."""
    matrix = confusion(truth, predicted, classes)
    each, present = class_scores(matrix), matrix.sum(0) + matrix.sum(1) > 0
    return {
        "accuracy": float(matrix.trace() / matrix.sum()),
        **{
            f"macro_{name}": float(getattr(each, name)[present].mean())
            for name in ("precision", "recall", "f1")
        },
    }


def selection_key(metric: str, accuracy: float, macro_f1: float, loss: float) -> tuple[float, float]:
    """Higher is better; ties go to the lower loss. Rounding keeps float error from breaking a tie."""
    return round({"accuracy": accuracy, "macro_f1": macro_f1, "loss": -loss}[metric], 12), -loss
