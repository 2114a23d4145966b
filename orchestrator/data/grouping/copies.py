"""Finds the images that are one picture: identical, re-encoded, resized, flipped or turned by right angles.

Comparing all pairs does not scale. Each thumbnail gets a short signature that flips and turns leave alone, a
k-d tree proposes near neighbours, and only those are compared pixel by pixel.
"""

from pathlib import Path

import numpy as np

from orchestrator.cache import cached
from orchestrator.data.images import DECODER_VERSION
from orchestrator.data.inspection import THUMBNAIL
from orchestrator.data.parallel import thread_count
from orchestrator.hashing import key_of

COPIES_VERSION = 2
FREQUENCIES = 5
NEIGHBOURS = 8
SIGNATURE_RADIUS = 0.1
MIN_CORRELATION = 0.98
# In levels of 255, at the thumbnail pixel that differs most. A correlation alone would join two leaves of one
# outline on a plain background, whatever their lesions.
MAX_BRIGHTNESS_GAP = 12
MAX_COLOUR_GAP = 20
# Resampling shifts edges a little, so this share of a contrast that both pictures have there is forgiven.
EDGE_ALLOWANCE = 0.4
CHUNK = 4096
TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32).T


def find_copies(records: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each of these rows of inspection records, a number that it shares with exactly its copies."""
    digests, first, inverse = np.unique(records["digest"][rows], return_index=True, return_inverse=True)

    def build(path: Path) -> None:
        np.save(path, _families(records["thumbnail"], rows[first]))

    name = key_of(COPIES_VERSION, DECODER_VERSION, digests.tobytes().decode()) + ".npy"
    return np.load(cached("copies", name, build))[inverse]


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` items, the lowest item that a chain of `pairs` joins it to."""
    lowest = np.arange(count)
    while len(pairs := pairs[lowest[pairs[:, 0]] != lowest[pairs[:, 1]]]):
        ends = lowest[pairs]
        np.minimum.at(lowest, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(lowest, higher_up := lowest[lowest]):
            lowest = higher_up
    return lowest


def _families(thumbnails: np.ndarray, rows: np.ndarray) -> np.ndarray:
    signatures = np.empty((len(rows), FREQUENCIES**2 - 1), np.float32)
    for start in range(0, len(rows), CHUNK):
        signatures[start : start + CHUNK] = _signatures(thumbnails[rows[start : start + CHUNK]])
    families = np.arange(len(rows))
    searched = asking = np.flatnonzero(signatures.any(axis=1))
    links = np.empty((0, 2), int)
    while len(asking) and len(searched) > 1:
        pairs = _candidates(signatures, searched, asking)
        same = [_same(thumbnails, rows[pairs[at : at + CHUNK]]) for at in range(0, len(pairs), CHUNK)]
        if not len(pairs) or not len(found := pairs[np.concatenate(same)]):
            break
        links = np.concatenate([links, found])
        families = components(len(rows), links)
        # A large family can fill its members' lists of neighbours and hide its other half, so it asks again
        # with one member standing for all.
        searched = searched[families[searched] == searched]
        asking = searched[np.bincount(families)[searched] > NEIGHBOURS // 2]
    return families


def _signatures(thumbnails: np.ndarray) -> np.ndarray:
    """The sizes of the lowest cosine terms. A flip changes only their signs; a turn also swaps u and v."""
    basis = np.cos(np.pi * np.outer(np.arange(FREQUENCIES), np.arange(THUMBNAIL) + 0.5) / THUMBNAIL)
    basis = (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)
    terms = np.abs(basis @ _standardised(thumbnails @ TO_YCBCR[:, 0]) @ basis.T)
    swapped = terms.transpose(0, 2, 1)
    upper = np.triu(np.ones(terms.shape[1:], bool))
    return np.where(upper, np.maximum(terms, swapped), np.minimum(terms, swapped)).reshape(len(terms), -1)[
        :, 1:
    ]


def _standardised(grey: np.ndarray) -> np.ndarray:
    """Mean 0 and length 1; all zeros for a picture of one colour."""
    centred = grey - grey.mean(axis=(1, 2), keepdims=True)
    length = np.sqrt(np.square(centred).sum(axis=(1, 2), keepdims=True))
    return centred / np.where(length > 0.1, length, np.inf)


def _candidates(signatures: np.ndarray, searched: np.ndarray, asking: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    # Turned to their principal axes, along which the tree cuts best, and asked in the tree's own order.
    signatures = signatures @ np.linalg.eigh(np.cov(signatures, rowvar=False))[1]
    tree = KDTree(signatures[searched], leafsize=32)
    asking = searched[tree.indices][np.isin(searched[tree.indices], asking)]
    # With `eps` the search is exact out to half the radius, where copies lie, and skips much of the rest.
    _, nearest = tree.query(
        signatures[asking],
        NEIGHBOURS + 1,
        eps=1,
        distance_upper_bound=SIGNATURE_RADIUS,
        workers=thread_count(),
    )
    asker, rank = np.nonzero(nearest < len(searched))
    pairs = np.sort(np.column_stack([asking[asker], searched[nearest[asker, rank]]]))
    return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)


def _same(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    first = thumbnails[pairs[:, 0]]
    correlation, second = _aligned(first, thumbnails[pairs[:, 1]])
    same = correlation >= MIN_CORRELATION
    brightness, colour = _gaps(first[same], second[same])
    same[same] = (brightness <= MAX_BRIGHTNESS_GAP) & (colour <= MAX_COLOUR_GAP)
    return same


def _aligned(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's best correlation under flips and turns, and `second` in that pose."""
    grid = np.arange(THUMBNAIL**2).reshape(THUMBNAIL, THUMBNAIL)
    poses = np.stack([np.rot90(side, turns).ravel() for side in (grid, grid.T) for turns in range(4)])
    one, other = (_standardised(side @ TO_YCBCR[:, 0]).reshape(len(side), -1) for side in (first, second))
    correlations = np.stack([np.einsum("ij,ij->i", one, other.take(pose, axis=1)) for pose in poses])
    best = poses[correlations.argmax(axis=0)] + grid.size * np.arange(len(first))[:, None]
    return correlations.max(axis=0), second.reshape(-1, 3).take(best.ravel(), axis=0).reshape(second.shape)


def _gaps(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's widest gap in brightness, and in colour."""
    from scipy.ndimage import morphological_gradient

    one, other = first @ TO_YCBCR, second @ TO_YCBCR
    contrast = np.minimum(*(morphological_gradient(side[..., 0], (1, 3, 3)) for side in (one, other)))
    gaps = np.abs(one - other) - EDGE_ALLOWANCE * contrast[..., None]
    return gaps[..., 0].max(axis=(1, 2)), gaps[..., 1:].max(axis=(1, 2, 3))
