"""Test results drawn from a model whose true accuracy is known, to see how often the intervals hold it."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from orchestrator.report.statistics import accuracy_interval, difference_interval

# Standard deviations on a probit scale: some leaves are hard, some photos are hard, and each run has its whims.
LEAF, PHOTO, ARM, WHIM = 1.0, 0.6, 0.4, 0.6


@dataclass(frozen=True)
class World:
    accuracy: float
    groups: int
    group_size: int
    """The mean; sizes run from 1 to twice this."""
    repeats: int
    seed_sd: float

    def draw(self, random, accuracies):
        """For arms of these true accuracies: their hits, the images' groups, and each repeat's luck."""
        groups = np.repeat(np.arange(self.groups), random.integers(1, 2 * self.group_size, self.groups))
        arms = len(accuracies)
        luck = self.seed_sd * random.standard_normal((arms, self.repeats, 1))
        ease = (
            LEAF * random.standard_normal(self.groups)[groups]
            + PHOTO * random.standard_normal(len(groups))
            + ARM * random.standard_normal((arms, 1, self.groups))[..., groups]
            + WHIM * random.standard_normal((arms, self.repeats, len(groups)), np.float32)
            + luck
        )
        scale = np.linalg.norm([LEAF, PHOTO, ARM, WHIM, self.seed_sd])
        return ease > -scale * special.ndtri(accuracies)[:, None, None], groups, luck[..., 0]


def coverage(world, runs):
    """How often the accuracy interval, and that of a difference from an arm with twice the errors, hold."""
    random, other = np.random.default_rng(0), 2 * world.accuracy - 1
    held = np.zeros(2)
    for _ in range(runs):
        (first, second), groups, _ = world.draw(random, [world.accuracy, other])
        alone, paired = accuracy_interval(first, groups), difference_interval(first, second, groups)
        held += [
            alone.low <= world.accuracy <= alone.high,
            paired.low <= world.accuracy - other <= paired.high,
        ]
    return held / runs


def false_alarms(world, arms, runs):
    """How often any of several equal arms is told from the one whose seeds were luckiest."""
    random, alarms = np.random.default_rng(0), 0
    for _ in range(runs):
        hits, groups, luck = world.draw(random, [world.accuracy] * arms)
        leader = luck.mean(1).argmax()
        alarms += any(
            difference_interval(hits[leader], other, groups, arms - 1).excludes_zero
            for other in np.delete(hits, leader, 0)
        )
    return alarms / runs
