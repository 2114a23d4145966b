"""Joins the groups whose photos seem to show one leaf.

These joins are guesses. A missed one inflates a score, while a wrong one only makes a split coarser, so they are
made readily, within limits that keep every class splittable. No image is ever left out because of one.
"""

import hashlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from orchestrator.cache import cached
from orchestrator.data.images import DECODER_VERSION
from orchestrator.data.inspection import Photos
from orchestrator.data.parallel import ticks
from orchestrator.data.row_cache import RowCache
from orchestrator.hashing import key_of

VERSION = 1
MIN_SIDE = 64
MIN_GROUPS = 3
# The largest group that a match may make: in images, and as a share of its class.
CONFIRMED_LIMIT, LIKELY_LIMIT = (40, 1 / 3), (24, 1 / 5)
# Likeness alone counts only in a class where keypoints show that some leaves were photographed again.
MIN_CONFIRMED_PHOTOS, MIN_CONFIRMED_SHARE = 4, 0.05
# The more of a class's photos have a clear match, the likelier a faint one is true, and the less it needs.
CLEAR_SCORE = 4
CLEAR_SHARES, SCORES_NEEDED = (0.2, 0.6), (4, 0.25)


def join_same_leaves(
    photos: Photos,
    labels: np.ndarray,
    groups: np.ndarray,
    families: np.ndarray,
    known: np.ndarray,
    train: np.ndarray,
) -> np.ndarray:
    """`groups`, joined further. `known` marks the photos with a leaf id, and `train` those that may be trained on."""
    facts = (labels, groups, families, known, train)
    digest = hashlib.sha256(b"".join(column.tobytes() for column in (photos.digests, *facts))).hexdigest()
    name = key_of(VERSION, DECODER_VERSION, digest) + ".npy"
    return np.load(cached("groups", name, lambda path: np.save(path, _joined(photos, *facts))))


def _joined(
    photos: Photos,
    labels: np.ndarray,
    groups: np.ndarray,
    families: np.ndarray,
    known: np.ndarray,
    train: np.ndarray,
) -> np.ndarray:
    joiner = Joiner(labels, groups, known, train)
    by_content = np.lexsort((photos.digests, labels))
    by_content = by_content[photos.sizes[by_content].max(axis=1) >= MIN_SIDE]
    distinct = by_content[np.sort(np.unique(families[by_content], return_index=True)[1])]
    classes = np.split(distinct, np.flatnonzero(np.diff(labels[distinct])) + 1)
    classes = [rows for rows in classes if len(set(groups[rows])) > MIN_GROUPS and not known[rows].all()]
    for rows, matches in zip(classes, _matches(photos, classes), strict=True):
        confirmed = matches[matches["confirmed"]]
        for one, other in rows[confirmed["pair"][np.argsort(-confirmed["score"], kind="stable")]].tolist():
            joiner.join(one, other, *CONFIRMED_LIMIT)
        if len(np.unique(confirmed["pair"])) >= max(MIN_CONFIRMED_PHOTOS, MIN_CONFIRMED_SHARE * len(rows)):
            _join_likely(joiner, rows, matches)
    return joiner.groups


class Joiner:
    """Merges groups, but never two with leaf ids, nor so many that a class could not reach every part."""

    def __init__(self, labels: np.ndarray, groups: np.ndarray, known: np.ndarray, train: np.ndarray) -> None:
        self.groups, self._labels, self._known, self._train = groups.copy(), labels, known, train
        self._class_sizes = np.bincount(labels)
        self._members: dict[int, list[int]] = defaultdict(list)
        for row, group in enumerate(groups.tolist()):
            self._members[group].append(row)
        self._counts = np.zeros((len(self._class_sizes), 2), int)
        for rows in self._members.values():
            self._counts[labels[rows[0]]] += self._counted(rows)

    def join(self, one: int, other: int, most_images: int, most_share: float) -> bool:
        """Merge the groups of two photos of one class, unless that would pass a limit."""
        kept, merged, label = self.groups[one], self.groups[other], self._labels[one]
        ours, theirs = self._members[kept], self._members[merged]
        if kept == merged or len(ours) + len(theirs) > min(
            most_images, most_share * self._class_sizes[label]
        ):
            return False
        if self._known[ours].any() and self._known[theirs].any():
            return False
        change = self._counted(ours + theirs) - self._counted(ours) - self._counted(theirs)
        if np.any((change < 0) & (self._counts[label] + change < MIN_GROUPS)):
            return False
        self._counts[label] += change
        self.groups[theirs] = kept
        ours += self._members.pop(merged)
        return True

    def _counted(self, rows: list[int]) -> np.ndarray:
        """What a group adds to its class's groups, and to those that can be trained on. A mixed one adds none."""
        pure = len(rows) == 1 or np.ptp(self._labels[rows]) == 0
        return np.array([pure, pure and self._train[rows].any()], int)


def _join_likely(joiner: Joiner, rows: np.ndarray, matches: np.ndarray) -> None:
    """Merge a class's groups, best first, by the evidence of all matches between two, per photo of the smaller."""
    clear = len(np.unique(matches["pair"][matches["score"] > CLEAR_SCORE])) / len(rows)
    needed = np.exp(np.interp(clear, CLEAR_SHARES, SCORES_NEEDED) / 2)
    # Each group goes by its first photo, so that ties are broken by content.
    _, first, inverse = np.unique(joiner.groups[rows], return_index=True, return_inverse=True)
    photos = Counter(first[inverse].tolist())
    evidence: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    queue: list[tuple[float, int, int]] = []

    def add(one: int, other: int, weight: float) -> None:
        if one != other:
            evidence[one][other] = evidence[other][one] = evidence[one][other] + weight

    def strength(one: int, other: int) -> float:
        return evidence[one][other] / min(photos[one], photos[other])

    def offer(one: int) -> None:
        for other in evidence[one]:
            if strength(one, other) >= needed:
                heapq.heappush(queue, (-strength(one, other), one, other))

    for pair, score in zip(first[inverse][matches["pair"]].tolist(), matches["score"].tolist(), strict=True):
        add(pair[0], pair[1], np.exp(score / 2))
    for one in photos:
        offer(one)
    while queue:
        offered, one, other = heapq.heappop(queue)
        current = one in photos and other in photos and -offered == strength(one, other)
        if current and joiner.join(rows[one], rows[other], *LIKELY_LIMIT):
            photos[one] += photos.pop(other)
            for third, weight in evidence.pop(other).items():
                del evidence[third][other]
                add(one, third, weight)
            offer(one)


def _matches(photos: Photos, classes: list[np.ndarray]) -> list[np.ndarray]:
    """Each class's matches. Only a class that has changed is matched again, and only new photos are read."""
    found = []
    with closing(ticks("Looking for photos of the same leaf", sum(map(len, classes)))) as progress:
        for rows in classes:
            name = key_of(VERSION, DECODER_VERSION, photos.digests[rows].tobytes().decode()) + ".npy"
            found.append(np.load(cached("matches", name, partial(_match, photos[rows], progress))))
    return found


def _match(photos: Photos, progress: Iterator[int], path: Path) -> None:
    import cv2
    from threadpoolctl import threadpool_limits

    from orchestrator.data.grouping import appearance, matching

    def describe(row: int, _: Path) -> np.ndarray:
        # OpenCV's code for each processor rounds in its own way. Part of this switch is per thread.
        cv2.setUseOptimized(False)
        return matching.describe(photos.picture(row, appearance.SIDE))

    keys = photos.digests.astype(str).tolist()
    descriptions = RowCache("descriptions", (VERSION, DECODER_VERSION), matching.DESCRIPTION, keys)
    optimized, threads = cv2.useOptimized(), cv2.getNumThreads()
    try:
        cv2.setNumThreads(1)  # Every core has a thread of ours already.
        with threadpool_limits(1):
            np.save(path, matching.find_matches(descriptions.read(describe, progress)))
    finally:
        cv2.setUseOptimized(optimized)
        cv2.setNumThreads(threads)
