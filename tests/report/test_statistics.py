import numpy as np
import pytest
from scipy import stats

from orchestrator.report.statistics import accuracy_interval, difference_interval
from tests.report.simulation import World, coverage, false_alarms

IMAGES = np.arange(2000)


def right(count):
    return count > IMAGES


def width(interval):
    return interval.high - interval.low


@pytest.mark.parametrize("count", [0, 1000, 1990, 2000])
def test_one_repeat_on_unrelated_images_gives_the_exact_binomial_interval(count):
    exact = stats.binomtest(count, 2000).proportion_ci()
    assert accuracy_interval(right(count)[None], IMAGES) == pytest.approx((count / 2000, *exact), abs=5e-5)


def test_copies_of_a_photo_add_no_certainty():
    hits = right(1800)[None]
    copied = accuracy_interval(hits.repeat(5, 1), IMAGES.repeat(5))
    assert copied == pytest.approx(accuracy_interval(hits, IMAGES), abs=1e-4)


def test_seeds_that_agree_do_not_hide_the_test_sets_own_error():
    hits = right(1800)[None]
    assert accuracy_interval(hits.repeat(10, 0), IMAGES) == pytest.approx(accuracy_interval(hits, IMAGES))


def test_seeds_that_disagree_give_at_least_students_interval():
    hits = np.array([right(count) for count in (1500, 1600, 1700)])
    low, high = stats.ttest_1samp(hits.mean(1), 0).confidence_interval()
    assert high - low < width(accuracy_interval(hits, IMAGES)) < 1.05 * (high - low)


def test_pairing_finds_a_gap_that_the_arms_own_intervals_hide():
    better, worse = right(1625)[None], right(1600)[None]
    assert accuracy_interval(better, IMAGES).low < accuracy_interval(worse, IMAGES).high
    assert difference_interval(better, worse, IMAGES).low > 0


@pytest.mark.parametrize(("gap", "told"), [(0, False), (5, False), (6, True)])
def test_a_few_disagreements_are_judged_as_mcnemars_exact_test_judges_them(gap, told):
    difference = difference_interval(right(2000)[None], right(2000 - gap)[None], IMAGES)
    assert difference.excludes_zero == told
    assert width(difference) > 0


def test_a_gap_that_stands_alone_can_fall_among_many_comparisons():
    pair = right(2000)[None], right(1992)[None]
    assert difference_interval(*pair, IMAGES).excludes_zero
    assert not difference_interval(*pair, IMAGES, comparisons=20).excludes_zero


@pytest.mark.parametrize(
    "world",
    [
        World(0.8, 300, 3, 2, 0.4),
        World(0.8, 300, 3, 3, 0),
        World(0.998, 300, 3, 3, 0.1),
        World(0.9, 15, 4, 1, 0),
    ],
    ids=["seeds dominate", "groups dominate", "nearly perfect", "small test set"],
)
def test_intervals_hold_the_truth(world):
    # 92% is 2.4 standard errors below 95% for 300 runs.
    assert min(coverage(world, runs=300)) > 0.92


def test_equal_arms_are_seldom_told_from_their_luckiest():
    assert false_alarms(World(0.9, 200, 2, 2, 0.4), arms=6, runs=200) < 0.08
