"""Stratified splits that keep groups whole, with test sets that nest.

The seed puts the groups in a queue. A held-out part starts with one group of every class, and then grows in
an order that keeps its classes in proportion and does not depend on its share. The share only says where to
stop, so a smaller test set is the beginning of a larger one.
"""

import heapq
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from orchestrator.data.catalogue import Catalogue
from orchestrator.data.sources.listing import PARTS
from orchestrator.errors import UserError
from orchestrator.hashing import seed_of
from orchestrator.study.cohort import Cohort
from orchestrator.terminal import counted, some

# Where groups hold several classes, one shuffle can fail to cover every part although another succeeds.
ATTEMPTS = 20


@dataclass(frozen=True, eq=False)
class Parts:
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split(catalogue: Catalogue, cohort: Cohort, seed: int, draw: int) -> Parts:
    """`draw` picks the validation images where the split names none. It never changes the test set."""
    groups, share = _groups(catalogue, cohort), cohort.validation
    if cohort.split == "given":
        train, validation, test = _given(catalogue)
        if len(validation):
            return Parts(train, validation, test)
        _, anchors = _anchored(catalogue, groups, train, 2, seed)
    else:
        in_test, anchors = _test_set(catalogue, cohort, seed)
        train, test = np.flatnonzero(~in_test), np.flatnonzero(in_test)
        if len(cohort.shares) == 3:
            share, draw = cohort.shares[1] / sum(cohort.shares[:2]), 0
    pool = _Pool(catalogue.labels[train], groups[train], seed_of("validation", seed, draw))
    # The seed's own anchors are known to work, so no draw can fail.
    in_validation = np.isin(groups[train], pool.take(share, pool.anchors(2) or anchors))
    return Parts(train[~in_validation], train[in_validation], test)


def _groups(catalogue: Catalogue, cohort: Cohort) -> np.ndarray:
    return catalogue.groups if cohort.grouping == "auto" else np.arange(len(catalogue))


@lru_cache(maxsize=8)
def _test_set(catalogue: Catalogue, cohort: Cohort, seed: int) -> tuple[np.ndarray, list[list[int]]]:
    """Which images are tested on, and the anchors that are left for validation and training."""
    groups = _groups(catalogue, cohort)
    pool, anchors = _anchored(catalogue, groups, np.arange(len(catalogue)), 3, seed)
    return np.isin(groups, pool.take(cohort.shares[-1], anchors)), anchors[1:]


class _Pool:
    """Shuffled groups, queued under each class that they hold."""

    def __init__(self, labels: np.ndarray, groups: np.ndarray, seed: int) -> None:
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
        return sorted(range(len(self.queues)), key=lambda label: len(self.queues[label]))

    def anchors(self, parts: int) -> list[list[int]] | None:
        """For each part, most held-out first, groups of its own that between them hold every class."""
        anchors: list[list[int]] = [[] for _ in range(parts)]
        covered: list[set[int]] = [set() for _ in range(parts)]
        used = set()
        for label in self.rarest_first():
            for part in (0, *range(parts - 1, 0, -1)):
                if label in covered[part]:
                    continue
                queue = reversed(self.queues[label]) if part else self.queues[label]
                if (group := next((group for group in queue if group not in used), None)) is None:
                    return None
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
        closed = {group for part in anchors for group in part}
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
    catalogue: Catalogue, groups: np.ndarray, rows: np.ndarray, parts: int, seed: int
) -> tuple[_Pool, list[list[int]]]:
    for attempt in range(ATTEMPTS):
        pool = _Pool(catalogue.labels[rows], groups[rows], seed_of("test", seed, attempt))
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
    also = [f"'{classes[other]}'" for other in others if len(pool.queues[other]) < parts]
    return UserError(
        f"The class '{classes[label]}' has {has}. {needs} to reach every part. {remedy}"
        + (f" Also too small: {some(also, 10)}." if also else "")
    )


def _given(catalogue: Catalogue) -> list[np.ndarray]:
    if catalogue.given is None:
        raise UserError(
            f"split: 'given' needs train and test folders, or a column of parts; {catalogue.name} has none. "
            "Use a split such as 80/20."
        )
    parts = [np.flatnonzero(catalogue.given == part) for part in PARTS]
    for part, rows in zip(PARTS, parts, strict=True):
        counts = np.bincount(catalogue.labels[rows], minlength=len(catalogue.classes))
        if not counts.all() and (len(rows) or part != "validation"):
            missing = [f"'{catalogue.classes[label]}'" for label in np.flatnonzero(counts == 0)]
            raise UserError(
                f"The given {part} part has no usable image of {some(missing, 10)}. Add one of each, "
                "choose other classes with `classes`, or pool the parts with a split such as 80/20."
            )
    return parts
