"""A model's predictions, and the one table of the metrics that score them. Importing this needs NumPy only."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

Scores = dict[str, float]
SelectionKey = tuple[float, float]
CONFIDENCE_BINS = 15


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

    def probabilities(self) -> np.ndarray:
        """A row for each image and a column for each class, after calibration."""
        assert self.logits is not None
        odds = np.exp(self.logits, dtype=float)
        return np.asarray(odds / odds.sum(1, keepdims=True))

    def take(self, chosen: np.ndarray) -> Self:
        """Those of some of the images."""
        return type(self)(**{name: each[chosen] for name, each in vars(self).items() if each is not None})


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
    return _class_scores(matrix.diagonal(), matrix.sum(1), matrix.sum(0))


def _class_scores(hits: np.ndarray, support: np.ndarray, claimed: np.ndarray) -> ClassScores:
    precision, recall, f1 = (hits / np.maximum(n, 0.5) for n in (claimed, support, (claimed + support) / 2))
    return ClassScores(precision, recall, f1, support)


def reliability(truth: np.ndarray, said: Predictions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bin of confidence that has images: their mean confidence, their accuracy and their number."""
    bins = np.searchsorted(np.linspace(0, 1, CONFIDENCE_BINS + 1)[1:-1], said.confidence)
    _, bins, sizes = np.unique(bins, return_inverse=True, return_counts=True)
    return (
        np.bincount(bins, said.confidence) / sizes,
        np.bincount(bins, truth == said.predicted) / sizes,
        sizes,
    )


Compute = Callable[[np.ndarray, Predictions], Any]
"""A function of the true labels and the predictions."""


@dataclass(frozen=True)
class Metric:
    label: str
    compute: Compute
    """The score, with NumPy alone, which is quick enough for every epoch."""
    by_image: Compute | None = None
    """A value for each image: their mean is the score, and their spread gives its interval. A study can choose by
    the metrics that have this, and only those are measured after every epoch."""
    reference: Callable[[Any, np.ndarray, Predictions], float] | None = None
    """The score from `sklearn.metrics`, which is the first argument."""
    bounds: tuple[float, float] = (0, 1)
    weighs_classes_alike: bool = False
    """A small class sways it about as much as a large one, so its interval rests on the small ones."""
    needs_probabilities: bool = False
    lower_is_better: bool = False
    format: str = ".2%"


def _mean_of(label: str, by_image: Compute, **options: Any) -> Metric:
    return Metric(label, lambda truth, said: by_image(truth, said).mean(dtype=float), by_image, **options)


def _from_counts(
    label: str, formula: Callable[..., np.ndarray], selects: bool = True, **options: Any
) -> Metric:
    """A metric whose `formula` takes each class's hits, true images and predictions, along the last axis."""

    def counts(truth: np.ndarray, said: Predictions) -> np.ndarray:
        classes, labels = max(truth.max(), said.predicted.max()) + 1, (truth, said.predicted)
        return np.array(
            [np.bincount(x, minlength=classes) for x in (truth[truth == said.predicted], *labels)]
        )

    def by_image(truth: np.ndarray, said: Predictions) -> np.ndarray:
        """The score, plus how far each image pulls it (the delta method)."""
        at, step = counts(truth, said), 1e-4
        nudges = step * np.eye(at.size).reshape(-1, *at.shape)
        slopes = (formula(*(at + nudges).swapaxes(0, 1)) - formula(*(at - nudges).swapaxes(0, 1))) / (
            2 * step
        )
        hit, true, claimed = slopes.reshape(at.shape)
        pull = len(truth) * (hit[truth] * (truth == said.predicted) + true[truth] + claimed[said.predicted])
        return np.asarray(formula(*at) + pull - pull.mean())

    return Metric(label, lambda *given: formula(*counts(*given)), by_image if selects else None, **options)


def _macro(label: str, name: str, **options: Any) -> Metric:
    """The mean of a class score over the classes that the images have. Predicting any other is a miss."""

    def mean(*counts: np.ndarray) -> np.ndarray:
        each = _class_scores(*counts)
        return np.asarray(np.mean(getattr(each, name), -1, where=each.support > 0.5))

    def reference(sklearn: Any, truth: np.ndarray, said: Predictions) -> float:
        score = getattr(sklearn, f"{name}_score")
        return float(score(truth, said.predicted, labels=np.unique(truth), average="macro", zero_division=0))

    return _from_counts(label, mean, reference=reference, weighs_classes_alike=True, **options)


def _agreement(label: str, most: Callable[..., np.ndarray], function: str) -> Metric:
    """Agreement beyond chance, as a share of the `most` that is possible, or 0 where none is."""

    def formula(hits: np.ndarray, support: np.ndarray, claimed: np.ndarray) -> np.ndarray:
        images = support.sum(-1)

        def unlike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return np.maximum(images**2.0 - (first * second).sum(-1), 0)

        beyond = hits.sum(-1) * images - (support * claimed).sum(-1)
        room = most(unlike, support, claimed)
        return np.where(room > 0, beyond / np.maximum(room, 1), 0)

    def reference(sklearn: Any, truth: np.ndarray, said: Predictions) -> float:
        return float(np.nan_to_num(getattr(sklearn, function)(truth, said.predicted)))

    return _from_counts(
        label, formula, reference=reference, bounds=(-1, 1), weighs_classes_alike=True, format=".4f"
    )


def _outranked(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The share of `others` that each value is above. A tie counts as half."""
    others = np.sort(others)
    return np.asarray(
        (others.searchsorted(values) + others.searchsorted(values, "right")) / (2 * len(others))
    )


def against_rest(truth: np.ndarray, said: Predictions) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each class that the images have: which are of it, and its probability. Nothing for a single class."""
    present, probabilities = np.unique(truth), said.probabilities()
    return [(truth == label, probabilities[:, label]) for label in present if len(present) > 1]


def _auc(truth: np.ndarray, said: Predictions) -> float:
    return float(np.mean([_outranked(p[own], p[~own]).mean() for own, p in against_rest(truth, said)] or 0.5))


def _auc_by_image(truth: np.ndarray, said: Predictions) -> np.ndarray:
    """From DeLong's placement values."""
    values, classes = np.full(len(truth), _auc(truth, said)), against_rest(truth, said)
    for own, p in classes:
        for side, placed in ((own, _outranked(p[own], p[~own])), (~own, 1 - _outranked(p[~own], p[own]))):
            values[side] += (placed - placed.mean()) / side.mean() / len(classes)
    return values


def _calibration_error(truth: np.ndarray, said: Predictions) -> float:
    confidence, accuracy, sizes = reliability(truth, said)
    return float(np.average(abs(confidence - accuracy), weights=sizes))


METRICS = {
    "accuracy": _mean_of("accuracy", lambda truth, said: truth == said.predicted),
    "loss": _mean_of(
        "loss", lambda _, said: said.loss, bounds=(0, np.inf), lower_is_better=True, format=".4f"
    ),
    "macro_precision": _macro("macro precision", "precision", selects=False),
    "macro_recall": _macro("macro recall", "recall", selects=False),
    "macro_f1": _macro("macro F1", "f1"),
    "balanced_accuracy": _macro("balanced accuracy", "recall"),
    "mcc": _agreement(
        "Matthews correlation", lambda unlike, a, b: np.sqrt(unlike(a, a) * unlike(b, b)), "matthews_corrcoef"
    ),
    "kappa": _agreement("Cohen's kappa", lambda unlike, a, b: unlike(a, b), "cohen_kappa_score"),
    "auc": Metric(
        "macro AUC",
        _auc,
        _auc_by_image,
        lambda sklearn, *given: np.mean([sklearn.roc_auc_score(*each) for each in against_rest(*given)]),
        weighs_classes_alike=True,
        needs_probabilities=True,
        format=".4f",
    ),
    "ece": Metric("calibration error", _calibration_error, lower_is_better=True, format=".4f"),
}
SELECTING = tuple(name for name, metric in METRICS.items() if metric.by_image)
FOR_IMBALANCE = "macro_f1"
"""The metric to choose by when some classes are far larger than others."""


def measurable(truth: np.ndarray, said: Predictions) -> list[str]:
    """The metrics that these predictions can be scored by. To rank probabilities takes two classes."""
    ranks = said.logits is not None and truth.min() < truth.max() and not np.isnan(said.logits).any()
    return [name for name, metric in METRICS.items() if ranks or not metric.needs_probabilities]


def scores(truth: np.ndarray, said: Predictions, names: Iterable[str] | None = None) -> Scores:
    """All measurable scores, from scikit-learn where it has them. Given `names`, only those, without loading it."""
    if names is not None:
        return {name: float(METRICS[name].compute(truth, said)) for name in names}
    from sklearn import metrics

    with warnings.catch_warnings(action="ignore"):  # It remarks on sets of a single class.
        return {
            name: float(
                f(metrics, truth, said)
                if (f := METRICS[name].reference)
                else METRICS[name].compute(truth, said)
            )
            for name in measurable(truth, said)
        }


def standard_error(metric: str, truth: np.ndarray, said: Predictions) -> float:
    """Of a metric that a study can choose by, if the images were unrelated."""
    by_image = METRICS[metric].by_image
    assert by_image
    return float(np.nan_to_num(np.std(by_image(truth, said)) / np.sqrt(len(truth))))


def selection_key(metric: str, found: Mapping[str, float]) -> SelectionKey:
    """What epochs, trials and arms are ordered by: higher is better, and ties go to the lower loss."""
    score = -found[metric] if METRICS[metric].lower_is_better else found[metric]
    return round(score, 12), -found["loss"]  # Rounded, so that float error cannot break a tie.


def score_text(metric: str, value: float) -> str:
    return format(value, METRICS[metric].format)
