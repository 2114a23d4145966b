import numpy as np
import pytest
from scipy import stats

from orchestrator.metrics import SELECTING
from orchestrator.report.statistics import ALPHA, holm, needed
from tests.report.simulation import World, coverage, false_alarms, metric_coverage, sample

IMAGES = np.arange(2000)


def right(count):
    return count > IMAGES


def accuracy_interval(hits, groups):
    return sample(hits, groups).interval


def difference(first, second, groups=IMAGES):
    return sample(first, groups).less(sample(second, groups))


def difference_interval(first, second, groups):
    return holm([difference(first, second, groups)])[0][0]


def width(interval):
    return interval.high - interval.low


@pytest.mark.parametrize("count", [0, 1000, 1990, 2000])
def test_one_repeat_on_unrelated_images_gives_jeffreys_interval(count):
    exact = stats.beta.interval(0.95, count + 0.5, 2000 - count + 0.5)
    assert accuracy_interval(right(count)[None], IMAGES) == pytest.approx((count / 2000, *exact), abs=5e-5)


def test_copies_of_a_photo_add_no_certainty():
    hits = right(1800)[None]
    copied = accuracy_interval(hits.repeat(5, 1), IMAGES.repeat(5))
    assert copied == pytest.approx(accuracy_interval(hits, IMAGES), abs=1e-4)


def test_seeds_that_agree_do_not_hide_the_test_sets_own_error():
    hits = right(1800)[None]
    assert accuracy_interval(hits.repeat(10, 0), IMAGES) == pytest.approx(
        accuracy_interval(hits, IMAGES), abs=1e-4
    )


def test_seeds_that_disagree_give_students_interval():
    hits = np.array([right(count) for count in (1500, 1600, 1700)])
    low, high = stats.ttest_1samp(hits.mean(1), 0).confidence_interval()
    assert width(accuracy_interval(hits, IMAGES)) == pytest.approx(high - low, rel=0.03)


def test_pairing_finds_a_gap_that_the_arms_own_intervals_hide():
    better, worse = right(1625)[None], right(1600)[None]
    assert accuracy_interval(better, IMAGES).low < accuracy_interval(worse, IMAGES).high
    assert difference_interval(better, worse, IMAGES).low > 0


@pytest.mark.parametrize(("gap", "told"), [(0, False), (4, False), (5, True)])
def test_a_few_disagreements_are_judged_as_mcnemars_mid_p_test_judges_them(gap, told):
    interval = difference_interval(right(2000)[None], right(2000 - gap)[None], IMAGES)
    assert interval.excludes_zero == told
    assert width(interval) > 0


def gaps(*counts):
    return [difference(right(2000)[None], right(2000 - count)[None]) for count in counts]


def test_a_gap_that_stands_alone_can_fall_among_many_comparisons():
    assert holm(gaps(6))[0][0].excludes_zero
    assert not holm(gaps(6, *[0] * 19))[0][0].excludes_zero


def test_clear_gaps_do_not_count_against_a_small_one_as_they_would_under_bonferroni():
    (small, alpha), *clear = holm(gaps(6, *[100] * 19))
    assert small.excludes_zero
    assert [alpha, *{level for _, level in clear}] == [ALPHA, ALPHA / 20]


def test_advice_asks_for_repeats_where_seeds_vary_and_for_images_where_they_do_not():
    seeds = difference(np.array([right(n) for n in (1600, 1700, 1800)]), np.array([right(1600)] * 3))
    assert needed(seeds.spread, ALPHA) == (7, 1)
    first, second = np.array([right(1600)] * 3), np.array([np.roll(right(1590), 45)] * 3)
    repeats, times = needed(difference(first, second).spread, ALPHA)
    assert repeats == 3
    larger = difference(np.tile(first, int(times)), np.tile(second, int(times)), np.arange(2000 * times))
    assert holm([larger])[0][0].excludes_zero
    assert needed(difference(first, first).spread, ALPHA) is None


WORLDS = {
    "seeds dominate": World(0.8, 300, 3, 2, 0.4),
    "groups dominate": World(0.8, 300, 3, 3, 0),
    "nearly perfect": World(0.998, 300, 3, 3, 0.1),
    "small test set": World(0.9, 15, 4, 1, 0),
    "folds": World(0.9, 200, 2, 3, 0.1, folds=5),
}


def test_intervals_hold_the_truth_and_no_more_and_find_more_than_plain_margins():
    held = np.array([coverage(world, runs=400) for world in WORLDS.values()])
    assert held[:, :2].min() > 0.9  # 1.5 standard errors below 92%.
    assert 0.94 < held[:, :2].mean() < 0.975
    assert held[:, 2].mean() > held[:, 3].mean() + 0.02


@pytest.mark.parametrize("name", SELECTING)
def test_every_metrics_intervals_hold_the_truth(name):
    assert min(metric_coverage(name, leaves=100, runs=100)) > 0.88


@pytest.mark.parametrize("repeats", [2, 3])
def test_equal_arms_are_seldom_told_from_their_luckiest(repeats):
    assert false_alarms(World(0.9, 200, 2, repeats, 0.4), arms=6, runs=300) < 0.1
