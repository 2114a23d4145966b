"""Finds the images that are one picture: identical, re-encoded, resized, flipped or turned by right angles.

Comparing all pairs does not scale. Each thumbnail gets a short descriptor that flips and turns leave alone, a
k-d tree proposes near neighbours, and only those are compared pixel by pixel. Different leaves can look
alike as thumbnails, so each pair is then confirmed on the pictures themselves.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from orchestrator.cache import cached
from orchestrator.data.images import DECODER_VERSION
from orchestrator.data.inspection import THUMBNAIL, Photos, thumbnails_of
from orchestrator.data.parallel import thread_count
from orchestrator.data.row_cache import RowCache
from orchestrator.hashing import key_of

COPIES_VERSION = 3
FREQUENCIES = 5
NEIGHBOURS = 8
SEARCH_RADIUS = 0.1
MIN_CORRELATION = 0.98
# In levels of 255, at the thumbnail pixel that differs most. A correlation alone would join two leaves of one
# outline on a plain background, whatever their lesions.
MAX_BRIGHTNESS_GAP = 12
MAX_COLOUR_GAP = 20
# Resampling shifts edges a little, so this share of a contrast that both pictures have there is forgiven.
EDGE_ALLOWANCE = 0.4
CLOSE_SIDE = 128
# At that size the widest gap may be this, plus a multiple of the median gap, which measures a copy's noise.
MAX_CLOSE_GAP, NOISE_ALLOWANCE = 24, 6
# Where only signatures are left and no closer look is possible, thumbnails must agree more tightly.
MAX_SIGNATURE_GAP, SIGNATURE_EDGE_ALLOWANCE = 7, 0.12
CHUNK = 4096
TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32).T


def find_copies(photos: Photos, thumbnails: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each photo, a number that it shares with exactly its copies. `rows` are its places in `thumbnails`."""
    digests, first, inverse = np.unique(photos.digests, return_index=True, return_inverse=True)

    def build(path: Path) -> None:
        distinct = photos[first]
        np.save(path, _families(thumbnails, rows[first], lambda pairs: _same_up_close(distinct, pairs)))

    name = key_of(COPIES_VERSION, DECODER_VERSION, digests.tobytes().decode()) + ".npy"
    return np.load(cached("copies", name, build))[inverse]


def originals(signatures: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each of the images with these signatures, the row in `among` of one that it is a copy of, or -1."""
    thumbnails = thumbnails_of(np.concatenate([among, signatures]))

    def confirm(pairs: np.ndarray) -> np.ndarray:
        first = thumbnails[pairs[:, 0]]
        gaps, _ = _gaps(first, _aligned(first, thumbnails[pairs[:, 1]])[1], SIGNATURE_EDGE_ALLOWANCE)
        return gaps <= MAX_SIGNATURE_GAP

    lowest = _families(thumbnails, np.arange(len(thumbnails)), confirm)[len(among) :]
    return np.where(lowest < len(among), lowest, -1)


def components(total: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `total` items, the lowest item that a chain of `pairs` joins it to."""
    lowest = np.arange(total)
    while len(pairs := pairs[lowest[pairs[:, 0]] != lowest[pairs[:, 1]]]):
        ends = lowest[pairs]
        np.minimum.at(lowest, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(lowest, higher_up := lowest[lowest]):
            lowest = higher_up
    return lowest


def _families(
    thumbnails: np.ndarray, rows: np.ndarray, confirm: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    descriptors = np.empty((len(rows), FREQUENCIES**2 - 1), np.float32)
    for start in range(0, len(rows), CHUNK):
        descriptors[start : start + CHUNK] = _descriptors(thumbnails[rows[start : start + CHUNK]])
    families = np.arange(len(rows))
    searched = asking = np.flatnonzero(descriptors.any(axis=1))
    links = np.empty((0, 2), int)
    while len(asking) and len(searched) > 1:
        pairs = _candidates(descriptors, searched, asking)
        same = [_same(thumbnails, rows[pairs[at : at + CHUNK]]) for at in range(0, len(pairs), CHUNK)]
        if not len(pairs) or not len(found := pairs[np.concatenate(same)]):
            break
        if not len(found := found[confirm(found)]):
            break
        links = np.concatenate([links, found])
        families = components(len(rows), links)
        # A large family can fill its members' lists of neighbours and hide its other half, so it asks again
        # with one member standing for all.
        searched = searched[families[searched] == searched]
        asking = searched[np.bincount(families)[searched] > NEIGHBOURS // 2]
    return families


def _descriptors(thumbnails: np.ndarray) -> np.ndarray:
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


def _candidates(descriptors: np.ndarray, searched: np.ndarray, asking: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    # Turned to their principal axes, along which the tree cuts best, and asked in the tree's own order.
    descriptors = descriptors @ np.linalg.eigh(np.cov(descriptors, rowvar=False))[1]
    tree = KDTree(descriptors[searched], leafsize=32)
    asking = searched[tree.indices][np.isin(searched[tree.indices], asking)]
    # With `eps` the search is exact out to half the radius, where copies lie, and skips much of the rest.
    _, nearest = tree.query(
        descriptors[asking],
        NEIGHBOURS + 1,
        eps=1,
        distance_upper_bound=SEARCH_RADIUS,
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


def _same_up_close(photos: Photos, pairs: np.ndarray) -> np.ndarray:
    @lru_cache(maxsize=256)
    def square(row: int) -> Image.Image:
        return Image.fromarray(photos.picture(row, CLOSE_SIDE).square(CLOSE_SIDE, profiled=False))

    def compare(index: int, _: Path) -> np.ndarray:
        pair = pairs[order[index]]
        side = min(CLOSE_SIDE, max(THUMBNAIL, photos.sizes[pair].min() * 2 // 3))
        one, other = (
            np.asarray(square(row).resize((side, side), Image.Resampling.BILINEAR))[None] for row in pair
        )
        other = _aligned(one, other)[1]
        noise = np.median(np.abs(one @ TO_YCBCR[:, 0] - other @ TO_YCBCR[:, 0]))
        return _gaps(one, other)[0][0] <= MAX_CLOSE_GAP + NOISE_ALLOWANCE * noise

    # Family by family, so that each picture is decoded once.
    order = np.argsort(components(len(photos.files), pairs)[pairs[:, 0]], kind="stable")
    keys = [pair.tobytes().decode() for pair in photos.digests[pairs[order]]]
    verdicts = RowCache("copy-checks", (COPIES_VERSION, DECODER_VERSION), np.dtype(bool), keys)
    return verdicts.read(compare, count())[np.argsort(order)]


def _aligned(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's best correlation under flips and turns, and `second` in that pose."""
    grid = np.arange(first[0, ..., 0].size).reshape(first.shape[1:3])
    poses = np.stack([np.rot90(side, turns).ravel() for side in (grid, grid.T) for turns in range(4)])
    one, other = (_standardised(side @ TO_YCBCR[:, 0]).reshape(len(side), -1) for side in (first, second))
    correlations = np.stack([np.einsum("ij,ij->i", one, other.take(pose, axis=1)) for pose in poses])
    best = poses[correlations.argmax(axis=0)] + grid.size * np.arange(len(first))[:, None]
    return correlations.max(axis=0), second.reshape(-1, 3).take(best.ravel(), axis=0).reshape(second.shape)


def _gaps(
    first: np.ndarray, second: np.ndarray, allowance: float = EDGE_ALLOWANCE
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's widest gap in brightness, and in colour."""
    from scipy.ndimage import morphological_gradient

    one, other = first @ TO_YCBCR, second @ TO_YCBCR
    contrast = np.minimum(*(morphological_gradient(side[..., 0], (1, 3, 3)) for side in (one, other)))
    gaps = np.abs(one - other) - allowance * contrast[..., None]
    return gaps[..., 0].max(axis=(1, 2)), gaps[..., 1:].max(axis=(1, 2, 3))
