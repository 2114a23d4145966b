import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from orchestrator.data.catalogue import Catalogue
from orchestrator.data.sources.listing import PARTS
from orchestrator.data.splits import coverage_notes, split
from orchestrator.errors import UserError
from orchestrator.study.cohort import Cohort

SEEDS = st.integers(0, 2**31)
DRAWS = st.integers(0, 10)
COHORTS = st.builds(
    Cohort, st.sampled_from(["80/20", "60/40", "70/10/20", "98/2", "5/95"]), st.sampled_from([0.1, 0.2, 0.9])
)


def catalogue_with(labels, groups, parts=None):
    names = [str(row) for row in range(len(labels))]
    classes = tuple(f"class{label}" for label in range(max(labels) + 1))
    parts = None if parts is None else np.array(parts)
    return Catalogue(
        "set", False, "", classes, names, names, names, np.array(labels), np.array(groups), parts, 0, [], []
    )


def of_leaves(classes):
    """From the sizes of each class's leaves."""
    leaves = [(label, size) for label, sizes in enumerate(classes) for size in sizes]
    rows = [(label, leaf) for leaf, (label, size) in enumerate(leaves) for _ in range(size)]
    return catalogue_with(*zip(*rows, strict=True))


def of_fields(fields):
    """From the labels of each field's images."""
    labels = np.unique(np.concatenate(fields), return_inverse=True)[1]
    return catalogue_with(labels, [field for field, images in enumerate(fields) for _ in images])


LEAVES = st.lists(st.lists(st.integers(1, 8), min_size=3, max_size=40), min_size=2, max_size=5).map(of_leaves)
FIELDS = st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=8), min_size=3, max_size=30).map(of_fields)


def parts_or_none(*arguments):
    try:
        return split(*arguments)
    except UserError:
        return None


@given(LEAVES | FIELDS, COHORTS, SEEDS, DRAWS)
def test_parts_are_disjoint_hold_every_class_and_keep_groups_whole(found, cohort, seed, draw):
    assume(parts := parts_or_none(found, cohort, seed, draw))
    rows = [parts.train, parts.validation, parts.test]
    assert sorted(np.concatenate(rows)) == list(range(len(found)))
    assert sum(len(set(found.groups[part])) for part in rows) == len(set(found.groups))
    for part in rows:
        assert set(found.labels[part]) == set(found.labels)
        assert list(part) == sorted(part)


@given(LEAVES, SEEDS, DRAWS, st.sampled_from(["auto", "none"]))
def test_every_class_is_split_to_within_one_group(found, seed, draw, grouping):
    parts = split(found, Cohort("70/30", grouping=grouping), seed, draw)
    for label in set(found.labels):
        largest = np.bincount(found.groups[found.labels == label]).max() if grouping == "auto" else 1
        train, validation, test = (np.sum(found.labels[part] == label) for part in map(parts.rows, PARTS))
        assert abs(test - 0.3 * (train + validation + test)) <= largest
        assert abs(validation - 0.2 * (train + validation)) <= largest


@given(LEAVES | FIELDS, SEEDS, DRAWS)
def test_test_sets_nest_and_ignore_the_draw(found, seed, draw):
    assume(first := parts_or_none(found, Cohort("80/20"), seed, 0))
    tests = [
        set(split(found, Cohort(text, 0.3), seed, draw).test)
        for text in ("70/10/20", "80/20", "70/30", "60/40")
    ]
    assert set(first.test) == tests[0] == tests[1] <= tests[2] <= tests[3]


@given(FIELDS, SEEDS)
def test_a_refusal_depends_on_neither_draw_nor_share(found, seed):
    outcomes = {
        parts_or_none(found, Cohort(text), seed, draw) is None
        for text in ("80/20", "20/80")
        for draw in range(5)
    }
    assert len(outcomes) == 1


@given(LEAVES, SEEDS, st.integers(1, 6))
def test_a_sample_can_be_split_too(found, seed, per_class):
    sample = found.sample(per_class)
    assert np.bincount(sample.labels).max() <= max(per_class, 3)
    assert set(sample.labels[split(sample, Cohort(), seed, 0).test]) == set(found.labels)


@given(LEAVES, SEEDS, st.randoms(use_true_random=False))
def test_the_order_of_rows_does_not_matter(found, seed, random):
    order = np.array(random.sample(range(len(found)), len(found)))
    shuffled = split(catalogue_with(found.labels[order], found.groups[order]), Cohort(), seed, 1)
    assert shuffled.parts.tolist() == split(found, Cohort(), seed, 1).parts[order].tolist()


def test_the_draw_moves_validation_only_where_the_split_names_none():
    found = of_leaves([[1] * 100] * 2)

    def distinct(text, part, seeds=(0,)):
        return len(
            {
                tuple(getattr(split(found, Cohort(text), seed, draw), part))
                for seed in seeds
                for draw in range(3)
            }
        )

    assert (distinct("80/20", "validation"), distinct("70/10/20", "validation")) == (3, 1)
    assert distinct("80/20", "test", seeds=(0, 1)) == 2
    assert [len(part) for part in map(split(found, Cohort("70/10/20"), 0, 0).rows, PARTS)] == [140, 20, 40]


@pytest.mark.parametrize("seed", range(10))
def test_a_huge_group_is_trained_on(seed):
    parts = split(of_leaves([[60] + [1] * 40] * 2), Cohort(), seed, 0)
    assert (len(parts.test), len(parts.validation)) == (40, 32)


@pytest.mark.parametrize("seed", range(5))
def test_plants_that_hold_several_classes_are_stratified(seed):
    rng = np.random.default_rng(seed)
    found = of_fields([rng.choice(4, 6, p=[0.6, 0.2, 0.15, 0.05]) for _ in range(300)])
    shares = np.bincount(found.labels[split(found, Cohort(), seed, 0).test]) / np.bincount(found.labels)
    assert np.abs(shares - 0.2).max() < 0.05


def test_grouping_none_splits_leaves_apart():
    found = of_leaves([[10, 10]] * 2)
    parts = split(found, Cohort(grouping="none"), 0, 0)
    assert set(found.groups[parts.test]) & set(found.groups[parts.train])


@pytest.mark.parametrize(("sizes", "has"), [([1, 1], "2 images"), ([9, 9], "18 images in 2 groups")])
def test_a_small_class_is_named_with_what_would_do(sizes, has):
    with pytest.raises(UserError, match=f"'class1' has {has}.*at least 3"):
        split(of_leaves([[1] * 9, sizes]), Cohort(), 0, 0)


def test_given_parts_are_kept_or_pooled():
    labels, names = [0, 1] * 10, ["train"] * 12 + ["validation"] * 4 + ["test"] * 4
    three = catalogue_with(labels, range(20), names)
    assert [list(split(three, Cohort("given"), 0, 3).rows(part)) for part in dict.fromkeys(names)] == [
        list(range(12)),
        list(range(12, 16)),
        list(range(16, 20)),
    ]
    assert len(split(three, Cohort("60/40"), 0, 0).test) == 8
    two = split(catalogue_with(labels, range(20), ["train"] * 16 + ["test"] * 4), Cohort("given"), 0, 1)
    assert (len(two.train), len(two.validation), list(two.test)) == (12, 4, list(range(16, 20)))


def test_given_needs_parts_and_every_class_in_training():
    with pytest.raises(UserError, match="has none"):
        split(of_leaves([[1] * 5] * 2), Cohort("given"), 0, 0)
    with pytest.raises(UserError, match="train part has no usable image of 'class2'"):
        split(catalogue_with([0, 1] * 4 + [2], range(9), ["train"] * 7 + ["test"] * 2), Cohort("given"), 0, 0)


@pytest.mark.parametrize(("part", "done"), [("test", "tested"), ("validation", "validated")])
def test_a_given_part_may_lack_a_class(part, done):
    other = "validation" if part == "test" else "test"
    found = catalogue_with([0, 1] * 4 + [1], range(9), ["train"] * 6 + [other] * 2 + [part])
    drawn = split(found, Cohort("given"), 0, 0)
    assert drawn.names() == found.given.tolist()
    assert coverage_notes(found, [drawn]) == [
        f"The {part} part has no image of 'class0', which is therefore not {done}."
    ]
