"""Finds the pairs of photos, within one class, that probably show the same leaf.

Two searches propose pairs: one by likeness, one by single keypoints. Each compares only within the cells of a
few random projection trees, so the cost per photo hardly grows with the class.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from orchestrator.data.grouping import appearance, keypoints
from orchestrator.data.images import Picture
from orchestrator.data.parallel import in_parallel

DESCRIPTION = np.dtype(keypoints.FIELDS + appearance.FIELDS)
MATCH = np.dtype([("pair", np.int64, 2), ("score", np.float32), ("confirmed", bool)])
PHOTO_CELL, PHOTO_TREES = 512, 3
KEYPOINT_CELL, KEYPOINT_TREES = 512, 2
NEIGHBOURS = 20
CHECKED_BY_LIKENESS, CHECKED_BY_VOTES, STRANGERS = 8, 4, 3
KEYPOINT_WEIGHT = 1.8
CONFIRMING_KEYPOINTS = 6.5
MIN_SCORE = -1.0
PAIRS_AT_ONCE = 64


def describe(picture: Picture) -> np.ndarray:
    """One `DESCRIPTION`: all that matching needs to know of a photo."""
    square = picture.square(appearance.SIDE, profiled=False)
    sideways = picture.orientation in (5, 6, 7, 8)
    aspect = (picture.width / picture.height) ** (-1 if sideways else 1)
    return np.array((*keypoints.describe(square, aspect), *appearance.describe(square)), DESCRIPTION)


def find_matches(descriptions: np.ndarray) -> np.ndarray:
    """The `MATCH` records of two or more photos. A score says by how much a pair beats its photos' other neighbours."""
    count = len(descriptions)
    alike, likeness = _alike(descriptions)
    usual = np.bincount(alike[:, 0], likeness) / np.bincount(alike[:, 0])
    lead = likeness - usual[alike].mean(axis=1)
    near = _best_of_each(alike, lead, CHECKED_BY_LIKENESS)
    near = near[lead[near] > MIN_SCORE]
    voted = np.unique(np.sort(_voted(descriptions)), axis=0)
    pairs, place = np.unique(np.sort(np.concatenate([alike[near], voted])), axis=0, return_inverse=True)
    scores = np.full(len(pairs), MIN_SCORE - 1)
    scores[place[: len(near)]] = lead[near]

    shared, mirrorable = _shared(descriptions, pairs), place[len(near) :]
    shared[mirrorable] = np.maximum(shared[mirrorable], _shared(descriptions, voted, mirrored=True))
    # A ruler, a stamp or a patterned cloth gives any two photos some keypoints in common.
    steps = 1 + np.arange(STRANGERS) * (count - 1) // STRANGERS
    strangers = np.stack(np.broadcast_arrays(rows := np.arange(count)[:, None], (rows + steps) % count), 2)
    chance = np.median(_shared(descriptions, strangers.reshape(-1, 2)).reshape(count, -1), axis=1)
    shared = (shared - 1.5 * chance[pairs].min(axis=1)).clip(0)

    matches = np.empty(len(pairs), MATCH)
    matches["pair"], matches["confirmed"] = pairs, shared >= CONFIRMING_KEYPOINTS
    matches["score"] = scores + KEYPOINT_WEIGHT * np.log(1 + shared / 2)
    return matches[matches["confirmed"] | (matches["score"] > MIN_SCORE)]


def _alike(descriptions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each photo paired with its nearest neighbours in likeness, and the likeness of each pair."""

    def nearest(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = appearance.likeness(descriptions[rows])
        np.fill_diagonal(scores, -np.inf)
        best = np.argsort(-scores, axis=1, kind="stable")[:, : min(NEIGHBOURS, len(rows) - 1)]
        pairs = np.column_stack([rows.repeat(best.shape[1]), rows[best].ravel()])
        return pairs, np.take_along_axis(scores, best, axis=1).ravel()

    colours = appearance.used_columns(descriptions["colours"].reshape(len(descriptions), -1))
    found = in_parallel(nearest, list(_cells(colours, PHOTO_CELL, PHOTO_TREES)))
    pairs, scores = map(np.concatenate, zip(*found, strict=True))
    pairs, first = np.unique(pairs, axis=0, return_index=True)
    best = _best_of_each(pairs, scores[first], NEIGHBOURS)
    return pairs[best], scores[first][best]


def _voted(descriptions: np.ndarray) -> np.ndarray:
    """Each photo paired with those that hold the nearest neighbours of most of its keypoints."""
    photo, point = np.nonzero(descriptions["frames"])
    descriptors = descriptions["descriptors"][photo, point]
    # With each bin and its mirror image put in order of size, a mirrored photo gives the same vectors.
    half = np.flatnonzero(np.arange(128) < keypoints.MIRRORED)
    one, other = descriptors.take(half, axis=1), descriptors.take(keypoints.MIRRORED[half], axis=1)
    vectors = np.hstack([np.maximum(one, other), np.minimum(one, other)])

    def nearest(rows: np.ndarray) -> np.ndarray:
        cell = vectors[rows].astype(np.float32)
        products = cell @ cell.T
        products[photo[rows, None] == photo[rows]] = 0
        return np.column_stack([rows, photo[rows[products.argmax(axis=1)]]])

    if not len(vectors):
        return np.empty((0, 2), int)
    votes = np.concatenate(list(in_parallel(nearest, list(_cells(vectors, KEYPOINT_CELL, KEYPOINT_TREES)))))
    codes, counts = np.unique(photo[votes[:, 0]] * len(descriptions) + votes[:, 1], return_counts=True)
    pairs = np.column_stack(np.divmod(codes, len(descriptions)))
    others = pairs[:, 0] != pairs[:, 1]
    return pairs[others][_best_of_each(pairs[others], counts[others], CHECKED_BY_VOTES)]


def _shared(descriptions: np.ndarray, pairs: np.ndarray, mirrored: bool = False) -> np.ndarray:
    batches = [pairs[start : start + PAIRS_AT_ONCE] for start in range(0, len(pairs), PAIRS_AT_ONCE)]
    counts = in_parallel(partial(keypoints.shared, descriptions, mirrored=mirrored), batches)
    return np.concatenate([np.empty(0), *counts])


def _cells(vectors: np.ndarray, size: int, trees: int) -> Iterator[np.ndarray]:
    """Sets of at most `size` rows that lie near each other. Each tree divides all the rows in its own way."""
    random = np.random.RandomState(0)  # Unlike a Generator's, its stream is the same in every NumPy.
    waiting = [np.arange(len(vectors))] * (trees if len(vectors) > size else 1)
    while waiting:
        if len(rows := waiting.pop()) <= size:
            yield rows
            continue
        # Cut across the line between two clusters, where few neighbours are parted.
        sample = vectors[rows[random.randint(len(rows), size=64)]].astype(np.float64)
        direction = sample[0] - sample[1]
        for _ in range(2):
            ranked = sample[np.argsort(sample @ direction, kind="stable")]
            direction = np.rint(ranked[:32].mean(axis=0) - ranked[32:].mean(axis=0))
        along = np.einsum("ij,j->i", vectors[rows], direction.astype(np.float32))
        waiting += np.array_split(rows[np.argsort(along, kind="stable")], 2)


def _best_of_each(pairs: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """Indices of the `count` best pairs that start with each photo."""
    order = np.lexsort((-scores, pairs[:, 0]))
    starts = pairs[order, 0]
    return order[np.arange(len(order)) - np.searchsorted(starts, starts) < count]
