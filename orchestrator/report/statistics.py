"""Intervals that take in both sources of luck: which seeds were drawn, and which groups were tested on.

Each end is the farther of two. One adds the two variances, which is right where the seeds' share is small or well
known. The other is Student's interval over the seeds, which is right where a few seeds vary much.

Each metric gives every test image a value whose mean is the score: right or wrong for accuracy, DeLong's placement
values for AUC, and the delta method for the rest. With r repeats, N images and a mean score p:

    V   the variance of p between groups
    S   the variance of p between repeats
    E   the part of both that comes from each repeat erring on images of its own
    G   the effective number of groups, N² / Σ (group size)². t has G − 1 degrees of freedom

For metrics other than accuracy and loss, N and G count each class as equally heavy. At the level alpha, the two are:

1. The joint margin, √(g² + z² max(0, S − E)), where g is the test groups' margin.
2. Student's margin on the variance S − 0.4 (alpha / 0.05)² E, laid out on the arcsine scale for a bounded score.

For a difference, g = t √(V + 1 / 4G²r), where the second term stands for disagreements that were not seen. For a
bounded score, g comes from Jeffreys's interval on N / D × (z / t)² images, where
D = (V N² + N / 2G√r) / (N p (1 − p) + ½), and at least 1 / √r for accuracy. Loss takes the margin of a difference, on
the square-root scale.

The m differences of one table are judged at alpha = 0.05 / m. Those that clear zero leave, and the rest are judged
again with the smaller m (Holm's method). Each interval is shown at the level where it was last judged.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from orchestrator.metrics import Metric, Predictions

ALPHA = 0.05
NOISE_REMOVED = 0.4
"""The share of the image-by-image noise that is taken out of Student's interval. In simulation, none gives 98%
coverage on average, and all of it about 89% in the worst case."""
MORE_REPEATS = (2, 3, 4, 5, 7, 10, 15, 20, 30, 50)
MORE_IMAGES = (1.5, 2, 3, 5, 10, 20)


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class Spread:
    """The mean of a sample, and the variances of that mean."""

    mean: float
    by_group: float
    by_seed: float
    noise: float
    """What both variances hold: each repeat errs on images of its own."""
    groups: float
    """How many groups of equal weight would tell as much."""
    images: float
    repeats: int

    def group_quantile(self, alpha: float) -> float:
        return _student(max(self.groups - 1, 1), alpha)

    def joint_margin(self, group_margin: float, alpha: float) -> float:
        return math.hypot(
            group_margin, _student(math.inf, alpha) * math.sqrt(max(self.by_seed - self.noise, 0))
        )

    def seed_margin(self, alpha: float) -> float:
        # Seeds that agree by chance get no margin, which must be rarer at a stricter level.
        variance = max(self.by_seed - NOISE_REMOVED * (alpha / ALPHA) ** 2 * self.noise, 0)
        return _student(self.repeats - 1, alpha) * math.sqrt(variance) if self.repeats > 1 else 0.0

    def margin(self, alpha: float) -> float:
        """Half the width of a symmetric interval. Arms that agree on every test image may yet differ a little."""
        unseen = 1 / (4 * self.groups**2 * self.repeats)
        by_group = self.group_quantile(alpha) * math.sqrt(self.by_group + unseen)
        return max(self.joint_margin(by_group, alpha), self.seed_margin(alpha))

    def with_more(self, repeats: int, times: float) -> Self:
        """What to expect of that many repeats, on a test set that many `times` as large."""
        noise = self.noise * self.repeats / repeats / times
        return replace(
            self,
            by_group=max(self.by_group - self.noise, 0) / times + noise,
            by_seed=max(self.by_seed - self.noise, 0) * self.repeats / repeats + noise,
            noise=noise,
            groups=self.groups * times,
            images=self.images * times,
            repeats=repeats,
        )


@dataclass(frozen=True)
class Sample:
    """A metric's values, with a row for each repeat and a column for each test image. A row's mean is its score."""

    metric: Metric
    values: np.ndarray
    truth: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(
        cls, metric: Metric, truth: np.ndarray, groups: np.ndarray, repeats: Sequence[Predictions]
    ) -> Self:
        assert metric.by_image
        return cls(metric, np.array([metric.by_image(truth, said) for said in repeats]), truth, groups)

    @cached_property
    def scores(self) -> np.ndarray:
        return np.asarray(self.values.mean(1, dtype=float))

    @cached_property
    def spread(self) -> Spread:
        repeats, images = self.values.shape
        _, group, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        totals = np.array([np.bincount(group, row) for row in self.values])
        residuals = (
            (totals - np.outer(self.scores, sizes)) / images * math.sqrt(len(sizes) / max(len(sizes) - 1, 1))
        )
        weights = (
            1 / np.bincount(self.truth)[self.truth] if self.metric.weighs_classes_alike else np.ones(images)
        )
        weights /= weights.sum()
        return Spread(
            mean=float(self.scores.mean()),
            by_group=np.square(residuals.mean(0)).sum(),
            by_seed=self.scores.var() / max(repeats - 1, 1),
            noise=residuals.var(0).sum() / max(repeats - 1, 1),
            groups=1 / np.square(np.bincount(group, weights)).sum(),
            images=1 / np.square(weights).sum(),
            repeats=repeats,
        )

    @cached_property
    def interval(self) -> Interval:
        """Of the mean score. It leans away from the metric's bounds. One repeat has no seed margin."""
        mean, (least, most) = self.spread.mean, self.metric.bounds
        if math.isinf(most):
            half = self.spread.margin(ALPHA) / (2 * math.sqrt(max(mean, 1e-6)))
            return Interval(mean, max(math.sqrt(mean) - half, 0) ** 2, (math.sqrt(mean) + half) ** 2)
        span = most - least
        shares = replace(self, values=(self.values - least) / span).spread if span != 1 else self.spread
        low, high = _share_interval(shares, counts=self.values.dtype == bool)
        return Interval(mean, least + span * low, least + span * high)

    def less(self, other: Self) -> Self:
        """The differences, paired by repeat and by image."""
        return replace(self, values=self.values.astype(float) - other.values)

    def take(self, repeats: np.ndarray) -> Self:
        return replace(self, values=self.values[repeats])


def holm(differences: Sequence[Sample]) -> list[tuple[Interval, float]]:
    """Each difference's interval, and the level at which Holm's method last judged it.

    All are judged at `ALPHA` over their number. Those that clear zero leave, and the rest are judged again.
    """
    judged, undecided = {}, list(range(len(differences)))
    while undecided:
        alpha = ALPHA / len(undecided)
        for index in undecided:
            spread, (least, most) = differences[index].spread, differences[index].metric.bounds
            margin = spread.margin(alpha)
            low, high = max(spread.mean - margin, least - most), min(spread.mean + margin, most - least)
            judged[index] = Interval(spread.mean, low, high), alpha
        if undecided == (rest := [index for index in undecided if not judged[index][0].excludes_zero]):
            break
        undecided = rest
    return list(judged.values())


def needed(difference: Spread, alpha: float) -> tuple[int, float] | None:
    """The repeats, and the multiple of the test set, at which a gap of this size would just show, if any would.

    More repeats come first, since they cost no photos.
    """
    now = difference.repeats
    more = [count for count in MORE_REPEATS if count > now > 1]
    plans = [(count, 1.0) for count in more] + [
        (count, times) for times in MORE_IMAGES for count in (now, *more[:4])
    ]
    return next(
        (plan for plan in plans if difference.with_more(*plan).margin(alpha) < abs(difference.mean)), None
    )


def _share_interval(spread: Spread, counts: bool) -> tuple[float, float]:
    """For a score from 0 to 1: Jeffreys's interval on the test set's effective size, and the seeds' margin."""
    from scipy import special

    share, images = min(max(spread.mean, 0), 1), spread.images
    # A few mistakes say little about how mistakes cluster, so half a mistake is assumed that takes a whole group.
    averaged = 1 / math.sqrt(spread.repeats)
    assumed = averaged * images / spread.groups / 2
    clustering = (spread.by_group * images**2 + assumed) / (images * share * (1 - share) + 0.5)
    size = (
        images
        / max(clustering, averaged * counts)
        * (_student(math.inf, ALPHA) / spread.group_quantile(ALPHA)) ** 2
    )
    low, high = special.betaincinv(share * size + 0.5, (1 - share) * size + 0.5, [ALPHA / 2, 1 - ALPHA / 2])
    # Seeds vary less near 0 and 1, and about evenly on the arcsine scale.
    angle, half = (
        math.asin(math.sqrt(share)),
        spread.seed_margin(ALPHA) / (2 * math.sqrt(share * (1 - share)) or 1),
    )
    seeds = np.sin(np.clip([angle - half, angle + half], 0, math.pi / 2)) ** 2
    return (
        float(max(min(share - spread.joint_margin(share - low, ALPHA), seeds[0]), 0)),
        float(min(max(share + spread.joint_margin(high - share, ALPHA), seeds[1]), 1)),
    )


def _student(freedom: float, alpha: float) -> float:
    from scipy import special  # Here, so that `status` does not load it.

    return float(special.stdtrit(freedom, 1 - alpha / 2))
