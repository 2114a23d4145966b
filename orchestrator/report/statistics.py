"""Intervals that take in both sources of luck: which seeds were drawn, and which groups were tested on.

Each source gets a margin of its own, and the two add in quadrature. The seeds' margin keeps its own few
degrees of freedom. Pooling them with the groups' many, as Welch and Satterthwaite would, covers too seldom
with two or three repeats.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

ALPHA = 0.05


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class _Spread(NamedTuple):
    """Of the mean of a table with a row per repeat and a column per test image."""

    mean: float
    group_variance: float
    seed_variance: float
    """A little of it is in `group_variance` too. Taking that out raises false alarms with few repeats."""
    groups: float
    """How many groups of equal size would tell as much."""
    repeats: int

    def group_quantile(self, alpha: float) -> float:
        return _student(max(self.groups - 1, 1), alpha)

    def seed_margin(self, alpha: float) -> float:
        return _student(self.repeats - 1, alpha) * math.sqrt(self.seed_variance) if self.repeats > 1 else 0.0


def accuracy_interval(hits: np.ndarray, groups: np.ndarray) -> Interval:
    """`hits` says, for each repeat and test image, whether it was right. One repeat has no seed margin."""
    spread, images = _spread(hits, groups), hits.shape[1]
    mean = spread.mean
    # A few mistakes say little about how mistakes cluster, so one more is assumed that takes a whole group.
    clustering = (spread.group_variance * images**2 + images / spread.groups) / (
        images * mean * (1 - mean) + 1
    )
    worth = images / max(clustering, 1) * (special.ndtri(1 - ALPHA / 2) / spread.group_quantile(ALPHA)) ** 2
    low, high = _clopper_pearson(mean * worth, (1 - mean) * worth)
    seeds = spread.seed_margin(ALPHA)
    return Interval(
        mean, max(mean - math.hypot(mean - low, seeds), 0), min(mean + math.hypot(high - mean, seeds), 1)
    )


def difference_interval(
    first: np.ndarray, second: np.ndarray, groups: np.ndarray, comparisons: int = 1
) -> Interval:
    """First less second, paired by repeat and by image. All `comparisons` such intervals hold at once."""
    spread, alpha = _spread(first.astype(np.int8) - second, groups), ALPHA / comparisons
    quantile = spread.group_quantile(alpha)
    # Arms that agree on every test image may yet differ, so some disagreement each way is assumed.
    unseen = quantile**2 / 2 / spread.groups**2
    margin = math.hypot(quantile * math.sqrt(spread.group_variance + unseen), spread.seed_margin(alpha))
    return Interval(spread.mean, max(spread.mean - margin, -1), min(spread.mean + margin, 1))


def _spread(values: np.ndarray, groups: np.ndarray) -> _Spread:
    repeats, images = values.shape
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    means = values.mean(1)
    totals = np.array([np.bincount(group, row) for row in values])
    residuals = (totals - np.outer(means, sizes)) / images
    unbiased = len(sizes) / max(len(sizes) - 1, 1)
    by_group = unbiased * np.square(residuals.mean(0)).sum()
    by_seed = means.var(ddof=1) / repeats if repeats > 1 else 0
    return _Spread(float(means.mean()), by_group, by_seed, images**2 / np.square(sizes).sum(), repeats)


def _student(freedom: float, alpha: float) -> float:
    return float(special.stdtrit(freedom, 1 - alpha / 2))


def _clopper_pearson(right: float, wrong: float) -> tuple[float, float]:
    low = special.betaincinv(right, wrong + 1, ALPHA / 2) if right else 0
    high = special.betaincinv(right + 1, wrong, 1 - ALPHA / 2) if wrong else 1
    return float(low), float(high)
