"""How far a photo lies from those that a model was trained on. Importing this needs no torch.

The measure is a Mahalanobis distance between descriptors (see `descriptors.py`). It is kept as a mean, a scale and
a few directions, from which no training image can be had back.
"""

from typing import Any, NamedTuple

import numpy as np

PASSING = 0.95
"""The share of new photos from the training images' own source that are to be familiar."""
FOLDS = 5
RANK = 128
RIDGE = 0.1
"""Added to the variance in every direction, since a few hundred images cannot show them all."""


class Familiarity[Array](NamedTuple):
    mean: Array
    scale: Array
    basis: Array
    """The directions in which training images vary most, each weighted by how much of a step along it is excused."""

    def novelty(self, descriptors: Any) -> Any:
        """For NumPy arrays and tensors alike. A photo is familiar up to 1."""
        standard = (descriptors - self.mean) * self.scale
        excused = standard @ self.basis
        return (standard * standard).sum(1) - (excused * excused).sum(1)


def fit_familiarity(descriptors: np.ndarray, groups: np.ndarray) -> Familiarity[np.ndarray] | None:
    """None if the images are too few or too alike.

    The threshold comes from images whose whole group was left out of the fit, since a new photo shows a new leaf.
    """
    names, numbers = np.unique(groups, return_inverse=True)
    if len(names) < FOLDS or not np.isfinite(descriptors).all():
        return None
    folds = [numbers % FOLDS == fold for fold in range(FOLDS)]
    held_out = np.concatenate([_fitted(descriptors[~fold]).novelty(descriptors[fold]) for fold in folds])
    threshold = np.quantile(
        held_out, PASSING, method="weibull"
    )  # The method that is unbiased for a new photo.
    if not threshold > 0:
        return None
    mean, scale, basis = _fitted(descriptors)
    return Familiarity(
        *(np.ascontiguousarray(each, np.float32) for each in (mean, scale / threshold**0.5, basis))
    )


def evenly(rows: np.ndarray, most: int) -> np.ndarray:
    """A sample of at most `most` rows. A catalogue is ordered by class, so each class keeps its share."""
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)]


def _fitted(descriptors: np.ndarray) -> Familiarity[np.ndarray]:
    mean, spread = descriptors.mean(0, float), descriptors.std(0, float)
    scale = 1 / (spread + 0.05 * np.median(spread) + 1e-6)  # A channel may be constant in training.
    standard = (descriptors - mean) * scale
    variances, directions = np.linalg.eigh(standard.T @ standard / len(standard))
    variances = variances[-RANK:].clip(0)
    return Familiarity(mean, scale, directions[:, -RANK:] * np.sqrt(variances / (variances + RIDGE)))
