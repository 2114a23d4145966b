"""Stratified splits that keep groups whole, with test sets that nest and stay put.

The seed puts the groups in a queue. A held-out part starts with what it is recorded to hold and one group of every
class, and then grows in an order that keeps its classes in proportion and does not depend on its share. The share
only says where to stop, so a smaller test set is the beginning of a larger one.
"""

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orchestrator.data.catalogue import Catalogue
from orchestrator.data.sources.listing import PARTS
from orchestrator.errors import UserError
from orchestrator.hashing import seed_of
from orchestrator.study.cohort import Cohort
from orchestrator.terminal import counted, some

TRAIN, VALIDATION, TEST = range(3)
NEW = -1
# Where groups hold several classes, one shuffle can fail to cover every part although another succeeds.
ATTEMPTS = 20


class SplitKey(NamedTuple):
    cohort: Cohort
    draw: int = 0
    """Picks the validation images where the cohort names none. It never changes the test set."""
    fold: int = 0


@dataclass(frozen=True, eq=False)
class Split:
    parts: np.ndarray
    """For each image, its place in PARTS. In a record of earlier runs, an image that they lacked is NEW."""

    def rows(self, *names: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.parts, [PARTS.index(name) for name in names]))

    @property
    def train(self) -> np.ndarray:
        return self.rows("train")

    @property
    def validation(self) -> np.ndarray:
        return self.rows("validation")

    @property
    def test(self) -> np.ndarray:
        return self.rows("test")

    def names(self) -> list[str]:
        return np.array(PARTS)[self.parts].tolist()


_Outline = tuple[np.ndarray, list[list[int]] | None]
"""Each image's part before validation images are drawn, and the anchors for that draw if there is to be one."""


def split(catalogue: Catalogue, cohort: Cohort, seed: int, draw: int) -> Split:
    """One split of images that have no record."""
    return draw_splits(catalogue, [key := SplitKey(cohort, draw)], seed, {})[key]


def draw_splits(
    catalogue: Catalogue, keys: Iterable[SplitKey], seed: int, recorded: Mapping[SplitKey, Split]
) -> dict[SplitKey, Split]:
    """A split for each key, in which every `recorded` image stays where it was.

    A group that has come to hold images of two parts goes whole to the one that is less held out, so that nothing
    that was trained on is ever tested on.
    """
    drawn: dict[SplitKey, Split] = {}
    tests: dict[Cohort, list[_Outline]] = {}
    for key in sorted(keys, key=lambda key: key.cohort.shares[-1:]):
        cohort = key.cohort
        if cohort not in tests:
            known = {**recorded, **drawn}
            several = cohort.folds > 1
            tests[cohort] = (
                _folds(catalogue, cohort, seed, known)
                if several
                else [_test_set(catalogue, cohort, seed, known)]
            )
        drawn[key] = _with_validation(catalogue, key, seed, *tests[cohort][key.fold], recorded)
    return drawn


def _groups(catalogue: Catalogue, cohort: Cohort) -> np.ndarray:
    return catalogue.groups if cohort.grouping == "auto" else np.arange(len(catalogue))


def _test_set(
    catalogue: Catalogue, cohort: Cohort, seed: int, recorded: Mapping[SplitKey, Split]
) -> _Outline:
    groups, rows = _groups(catalogue, cohort), np.arange(len(catalogue))
    if cohort.split == "given":
        parts = _given(catalogue)
        left = None if VALIDATION in parts else _anchored(catalogue, groups, rows[parts == TRAIN], 2, seed)[1]
        return parts, left
    share, none = cohort.shares[-1], np.zeros(len(rows), bool)
    related = [
        (other.shares[-1], before.parts)
        for (other, *_), before in recorded.items()
        if other.shares and other.grouping == cohort.grouping
    ]
    tested = np.any([none, *(parts == TEST for its, parts in related if its <= share)], 0)
    trained = np.any(
        [none, *(np.isin(parts, (TRAIN, VALIDATION)) for its, parts in related if its >= share)], 0
    )
    pool, anchors = _anchored(catalogue, groups, rows, 3, seed, *_settled(groups, tested, trained))
    return np.where(np.isin(groups, pool.take(share, anchors)), TEST, TRAIN), anchors[1:]


def _folds(
    catalogue: Catalogue, cohort: Cohort, seed: int, recorded: Mapping[SplitKey, Split]
) -> list[_Outline]:
    """Deal the groups into folds. A new group goes to the fold that has the least of its classes, largest first."""
    from scipy import sparse

    _, groups = np.unique(_groups(catalogue, cohort), return_inverse=True)
    contents = sparse.csr_array((np.ones(len(groups)), (groups, catalogue.labels)))
    folds, sizes = np.full(len(set(groups.tolist())), NEW), np.bincount(groups)
    for fold in reversed(range(cohort.folds)):
        if before := recorded.get(SplitKey(cohort, 0, fold)):
            folds[groups[before.parts == TEST]] = fold
    held = np.array([contents[folds == fold].sum(0) for fold in range(cohort.folds)])
    order = np.random.default_rng(seed_of("folds", seed)).permutation(np.flatnonzero(folds == NEW))
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        cells = slice(*contents.indptr[group : group + 2])
        labels, counts = contents.indices[cells], contents.data[cells]
        folds[group] = fold = np.lexsort((held.sum(1), held[:, labels] @ counts))[0]
        held[fold, labels] += counts
    if not held.sum(1).all():
        raise UserError(
            f"{counted(len(sizes), 'group')} of images cannot fill {cohort.folds} folds. Ask for fewer."
        )
    outlines: list[_Outline] = []
    for fold in range(cohort.folds):
        parts = np.where(folds[groups] == fold, TEST, TRAIN)
        if missing := absent_classes(catalogue, parts == TRAIN):
            raise UserError(
                f"One fold has all images of {some(missing, 10)}, and so none to train on. Add other leaves."
            )
        rows = np.flatnonzero(parts == TRAIN)
        outlines.append((parts, _anchored(catalogue, _groups(catalogue, cohort), rows, 2, seed)[1]))
    return outlines


def _with_validation(
    catalogue: Catalogue,
    key: SplitKey,
    seed: int,
    parts: np.ndarray,
    anchors: list[list[int]] | None,
    recorded: Mapping[SplitKey, Split],
) -> Split:
    parts, (cohort, draw, _) = parts.astype(np.int8), key
    if anchors is None:
        return Split(parts)
    share, rows = cohort.validation, np.flatnonzero(parts == TRAIN)
    if len(cohort.shares) == 3:
        share, draw = cohort.shares[1] / sum(cohort.shares[:2]), 0
    earlier = recorded.get(key._replace(draw=draw))
    before = earlier.parts[rows] if earlier else np.full(len(rows), NEW)
    labels, groups = catalogue.labels[rows], _groups(catalogue, cohort)[rows]
    settled = _settled(groups, before == VALIDATION, before == TRAIN)
    pool = _Pool(labels, groups, seed_of("validation", seed, draw), *settled)
    # The seed's own anchors are known to work, so no draw can fail.
    chosen = pool.anchors(2) or [sorted(pool.held - set(anchors[1])) or anchors[0], anchors[1]]
    parts[rows[np.isin(groups, pool.take(share, chosen))]] = VALIDATION
    return Split(parts)


def _settled(
    groups: np.ndarray, held_out: np.ndarray, kept: np.ndarray
) -> tuple[frozenset[int], frozenset[int]]:
    """The groups that must be held out and those that must not be, from which of their images were."""
    barred = frozenset(groups[kept].tolist())
    return frozenset(groups[held_out].tolist()) - barred, barred


class _Pool:
    """Shuffled groups, queued under each class that they hold. Some may be `held` out already, or `barred`."""

    def __init__(
        self, labels: np.ndarray, groups: np.ndarray, seed: int, held: frozenset[int], barred: frozenset[int]
    ) -> None:
        self.held, self.barred = held, barred
        totals = np.bincount(labels)
        cells, count = np.unique(groups * len(totals) + labels, return_counts=True)
        group, label = np.divmod(cells, len(totals))
        share, spread = count / totals[label], np.bincount(label)
        # A group that is much of its class would swamp a held-out part, so it waits at the back.
        place = np.random.default_rng(seed).random(group[-1] + 1)
        np.maximum.at(place, group, np.where(share > np.clip(2 / spread[label], 0.1, 0.35), 1 + share, 0))
        queued = group[np.argsort(label * 4 + place[group], kind="stable")]
        self.queues: list[list[int]] = [queue.tolist() for queue in np.split(queued, np.cumsum(spread)[:-1])]
        self.totals: list[int] = totals.tolist()
        self._cells = list(zip(label.tolist(), count.tolist(), strict=True))
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(group))]).tolist()

    def contents(self, group: int) -> list[tuple[int, int]]:
        """Its classes, each with its number of images."""
        return self._cells[self._starts[group] : self._starts[group + 1]]

    def rarest_first(self) -> list[int]:
        free = [len(queue) - len(self.held.intersection(queue)) for queue in self.queues]
        return sorted(range(len(free)), key=free.__getitem__)

    def anchors(self, parts: int) -> list[list[int]] | None:
        """For each part, most held-out first, groups of its own that between them hold every class.

        The first part goes without a class whose groups are all barred from it, or needed by the other parts.
        """
        anchors: list[list[int]] = [sorted(self.held), *([] for _ in range(parts - 1))]
        covered = [{label for group in part for label, _ in self.contents(group)} for part in anchors]
        used = set(self.held)
        for label in self.rarest_first():
            for part in (0, *range(parts - 1, 0, -1)):
                if label in covered[part]:
                    continue
                free = [group for group in self.queues[label] if group not in used]
                if not part and not self.barred.isdisjoint(free):
                    free = [group for group in free if group not in self.barred and len(free) >= parts]
                    if not free:
                        continue
                if not free:
                    return None
                # A group that is barred anyway costs the first part nothing.
                group = max(reversed(free), key=self.barred.__contains__) if part else free[0]
                used.add(group)
                anchors[part].append(group)
                covered[part].update(held for held, _ in self.contents(group))
        return anchors

    def take(self, share: float, anchors: list[list[int]]) -> list[int]:
        """The first part's anchors, and further groups for as long as they bring it nearer to `share`."""
        taken, counts = list(anchors[0]), [0] * len(self.totals)
        for group in taken:
            for label, count in self.contents(group):
                counts[label] += count
        closed = {group for part in anchors for group in part} | self.barred
        queues = [iter(queue) for queue in self.queues]
        offers: list[tuple[float, int, int]] = []

        def midway(group: int) -> float:
            """The share that its classes have reached when half of the group is in."""
            size, reached = 0, 0.0
            for label, count in self.contents(group):
                size += count
                reached += count * (counts[label] + count / 2) / self.totals[label]
            return reached / size

        def offer_next(label: int) -> None:
            for group in queues[label]:
                if group not in closed:
                    return heapq.heappush(offers, (midway(group), label, group))

        for label in range(len(queues)):
            offer_next(label)
        while offers and offers[0][0] <= share:
            offered, label, group = heapq.heappop(offers)
            if group not in closed:
                if (now := midway(group)) > offered:
                    heapq.heappush(offers, (now, label, group))
                    continue
                taken.append(group)
                closed.add(group)
                for held, count in self.contents(group):
                    counts[held] += count
            offer_next(label)
        return taken


def _anchored(
    catalogue: Catalogue,
    groups: np.ndarray,
    rows: np.ndarray,
    parts: int,
    seed: int,
    held: frozenset[int] = frozenset(),
    barred: frozenset[int] = frozenset(),
) -> tuple[_Pool, list[list[int]]]:
    for attempt in range(ATTEMPTS):
        pool = _Pool(catalogue.labels[rows], groups[rows], seed_of("test", seed, attempt), held, barred)
        if anchors := pool.anchors(parts):
            return pool, anchors
        if min(map(len, pool.queues)) < parts:
            break
    raise _too_small(catalogue.classes, pool, parts)


def _too_small(classes: tuple[str, ...], pool: _Pool, parts: int) -> UserError:
    label, *others = pool.rarest_first()
    images, groups = pool.totals[label], len(pool.queues[label])
    has = counted(images, "image" if parts == 3 else "training image")
    needs = f"It needs at least {max(parts, groups + 1)}"
    remedy = "Add photos, or leave it out with `classes`."
    if groups < images or groups >= parts:
        has += (
            f" in {counted(groups, 'group')} (a group is one leaf, plant or field, or copies of one picture)"
        )
        needs += " groups"
        remedy = (
            "Add photos of other leaves, leave it out with `classes`, or use finer groups. "
            "If a table's column is wrongly read as the group, add --set data.group_column=none."
        )
    if tested := len(pool.held.intersection(pool.queues[label])):
        has += f", and {counted(tested, 'group')} of it must stay in the test set"
        needs, remedy = "It needs two other groups", f"{remedy} Or draw afresh, with another seed or --out."
    also = [f"'{classes[other]}'" for other in others if len(pool.queues[other]) < parts]
    return UserError(
        f"The class '{classes[label]}' has {has}. {needs} to reach every part. {remedy}"
        + (f" Also too small: {some(also, 10)}." if also else "")
    )


def _given(catalogue: Catalogue) -> np.ndarray:
    if catalogue.given is None:
        raise UserError(
            f"split: 'given' needs train and test folders, or a column of parts; {catalogue.name} has none. "
            "Use a split such as 80/20."
        )
    parts = np.argmax(catalogue.given[:, None] == np.array(PARTS), 1)
    if TEST not in parts:
        raise UserError("The given test part has no usable image. Pool the parts with a split such as 80/20.")
    if missing := absent_classes(catalogue, parts == TRAIN):
        raise UserError(
            f"The given train part has no usable image of {some(missing, 10)}. Add one of each, "
            "choose other classes with `classes`, or pool the parts with a split such as 80/20."
        )
    return parts


def absent_classes(catalogue: Catalogue, rows: np.ndarray) -> list[str]:
    """The classes that none of these images has, in quotes."""
    present = set(catalogue.labels[rows].tolist())
    return [f"'{name}'" for label, name in enumerate(catalogue.classes) if label not in present]


def coverage_notes(catalogue: Catalogue, splits: Iterable[Split]) -> list[str]:
    """A sentence for each held-out part that lacks a class."""
    notes = [
        f"The {part} part has no image of {some(missing, 10)}, which is therefore not {done}."
        for each in splits
        for part, done in (("test", "tested"), ("validation", "validated"))
        if (missing := absent_classes(catalogue, each.rows(part)))
    ]
    return list(dict.fromkeys(notes))
