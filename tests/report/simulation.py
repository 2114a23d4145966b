"""Test results drawn from a model whose true accuracy is known, to see how often the intervals hold it."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from orchestrator.metrics import METRICS, Predictions
from orchestrator.report.statistics import Sample, holm

# Standard deviations on a probit scale: some leaves are hard, some photos are hard, and each run has its whims.
LEAF, PHOTO, ARM, WHIM = 1.0, 0.6, 0.4, 0.6
FOLD = 0.05
"""A fold's training images and chosen recipe are lucky too, and stay the same in every repeat."""


@dataclass(frozen=True)
class World:
    accuracy: float
    groups: int
    group_size: int
    """The mean; sizes run from 1 to twice this."""
    repeats: int
    seed_sd: float
    folds: int = 1
    """With more than one, each repeat has that many models, and each tests its own share of the groups."""

    def draw(self, random, accuracies):
        """For arms of these true accuracies: their hits, the images' groups, and each repeat's luck."""
        groups = np.repeat(np.arange(self.groups), random.integers(1, 2 * self.group_size, self.groups))
        arms = len(accuracies)
        fold_sd = FOLD * (self.folds > 1)
        luck = self.seed_sd * random.standard_normal((arms, self.repeats, self.folds))
        luck += fold_sd * random.standard_normal((arms, 1, self.folds))
        ease = (
            LEAF * random.standard_normal(self.groups)[groups]
            + PHOTO * random.standard_normal(len(groups))
            + ARM * random.standard_normal((arms, 1, self.groups))[..., groups]
            + WHIM * random.standard_normal((arms, self.repeats, len(groups)), np.float32)
            + luck[..., groups % self.folds]
        )
        scale = np.linalg.norm([LEAF, PHOTO, ARM, WHIM, self.seed_sd, fold_sd])
        return ease > -scale * special.ndtri(accuracies)[:, None, None], groups, luck.mean(2)


def sample(hits, groups):
    return Sample(METRICS["accuracy"], hits, np.zeros(len(groups), int), groups)


def plain_margin(difference):
    """The yardstick for power: each source's own t margin, in quadrature, which is safe and wide."""
    spread = difference.spread
    t, seeds = special.stdtrit([max(spread.groups - 1, 1), max(spread.repeats - 1, 1)], 0.975)
    return np.hypot(
        t * np.sqrt(spread.by_group + t**2 / 2 / spread.groups**2), seeds * np.sqrt(spread.by_seed)
    )


def coverage(world, runs, seed=0):
    """How often the interval holds an accuracy, and its difference from an arm with twice the errors.

    Then how often that difference is found, and how often `plain_margin` finds it.
    """
    random, gap = np.random.default_rng(seed), 1 - world.accuracy
    held = np.zeros(4)
    for _ in range(runs):
        hits, groups, _ = world.draw(random, [world.accuracy, world.accuracy - gap])
        first, second = (sample(each, groups) for each in hits)
        ((paired, _),) = holm([difference := first.less(second)])
        held += [
            first.interval.low <= world.accuracy <= first.interval.high,
            paired.low <= gap <= paired.high,
            paired.low > 0,
            paired.estimate > plain_margin(difference),
        ]
    return held / runs


def false_alarms(world, arms, runs):
    """How often any of several equal arms is told from the one whose seeds were luckiest."""
    random, alarms = np.random.default_rng(0), 0
    for _ in range(runs):
        hits, groups, luck = world.draw(random, [world.accuracy] * arms)
        samples = [sample(each, groups) for each in hits]
        leader = samples.pop(luck.mean(1).argmax())
        alarms += any(interval.excludes_zero for interval, _ in holm([each.less(leader) for each in samples]))
    return alarms / runs


def metric_coverage(name, leaves, runs, repeats=3):
    """As `coverage`'s first two, for any metric, on classes of 70%, 20% and 10%. A very large test set is the truth."""
    random, metric = np.random.default_rng(0), METRICS[name]

    def draw(count):
        groups = np.arange(count).repeat(2)
        truth = np.searchsorted([0.7, 0.9], (groups + 0.5) / count)
        looks = LEAF * random.standard_normal((count, 3))[groups]
        for skill in (2.5, 2):
            whims = WHIM * random.standard_normal((repeats, len(groups), 3))
            said = [
                Predictions.from_logits(groups, truth, np.eye(3)[truth] * skill + looks + w) for w in whims
            ]
            yield Sample.of(metric, truth, groups, said)

    true, other = (each.scores.mean() for each in draw(50_000))
    held = np.zeros(2)
    for _ in range(runs):
        first, second = draw(leaves)
        ((paired, _),) = holm([first.less(second)])
        held += [first.interval.low <= true <= first.interval.high, paired.low <= true - other <= paired.high]
    return held / runs
