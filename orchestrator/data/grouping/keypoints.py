"""SIFT keypoints, and how many of them two photos share in one arrangement.

This finds a picture again after it was cropped, turned, mirrored or relit, with or without a plain background.
"""

import cv2
import numpy as np

AREA = 96**2
COUNT = 96
MATCHES = 32
FIELDS = [
    ("places", np.complex64, COUNT),
    ("frames", np.complex64, COUNT),  # Size and direction. Zero where the picture has no more keypoints.
    ("descriptors", np.uint8, (COUNT, 128)),
]
# Where a descriptor's 4 × 4 cells and 8 directions go when the picture is mirrored.
MIRRORED = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()
# How far a keypoint may lie from where another puts it: a share of the picture, and of their distance.
SLACK, BEND = 0.015, 0.2
MAX_FRAME_CHANGE = 0.4
# Keypoints that are nearer than this share of the picture are one feature, found twice.
MIN_DISTANCE = 0.04


def describe(picture: np.ndarray, aspect: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `FIELDS` of a square picture that was squashed from this width over height."""
    stretch = np.clip(aspect, 1 / 8, 8) ** 0.5
    size = round(AREA**0.5 * stretch), round(AREA**0.5 / stretch)
    grey = cv2.resize(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
    points, found = cv2.SIFT.create(COUNT, contrastThreshold=0.01, sigma=1.3).detectAndCompute(grey, None)
    places, frames = np.zeros((2, COUNT), np.complex64)
    descriptors = np.zeros((COUNT, 128), np.uint8)
    if points:
        facts = np.array([(*point.pt, point.size, point.angle, -point.response) for point in points])
        strongest = np.lexsort(facts.T)[:COUNT]
        (x, y, width, angle, _), found = facts[strongest].T, found[strongest]
        places[: len(x)] = (x + 1j * y) / AREA**0.5
        frames[: len(x)] = width * np.exp(1j * np.radians(angle))
        # RootSIFT, in whole numbers, whose products are exact on any processor.
        roots = np.sqrt(found / found.sum(axis=1, keepdims=True).clip(1))
        descriptors[: len(x)] = np.rint(512 * roots).clip(0, 255)
    return places, frames, descriptors


def shared(descriptions: np.ndarray, pairs: np.ndarray, mirrored: bool = False) -> np.ndarray:
    """For each pair, about the number of matching keypoints that one turn and zoom brings together.

    Like RANSAC, but with every guess tried: one match fixes a turn and a zoom, and the others agree or not.
    """
    (places, other_places), (frames, other_frames), (ours, theirs) = (
        descriptions[name][pairs.T] for name, *_ in FIELDS
    )
    if mirrored:
        places, frames, ours = places.conj(), frames.conj(), ours.take(MIRRORED, axis=2)
    products = ours.astype(np.float32) @ theirs.astype(np.float32).transpose(0, 2, 1)
    pair, partner = np.arange(len(pairs))[:, None], products.argmax(axis=2)
    best = products[pair, np.arange(COUNT), partner]
    best[best < products.max(axis=1)[pair, partner]] = 0
    one = np.argsort(-best, axis=1, kind="stable")[:, :MATCHES]
    other, mutual = partner[pair, one], best[pair, one] > 0

    turns = np.where(mutual, other_frames[pair, other], 0) / np.where(mutual, frames[pair, one], 1)
    steps, other_steps = _differences(places[pair, one]), _differences(other_places[pair, other])
    distances = np.abs(steps)
    agree = (
        (np.abs(other_steps - turns[..., None] * steps) < SLACK + BEND * distances)
        & (np.abs(_differences(turns)) < MAX_FRAME_CHANGE * np.abs(turns)[..., None])
        & (distances > MIN_DISTANCE)
    ).astype(np.float32)
    # Agreeing triples grow as the square of a true arrangement's size, and seldom arise by chance.
    return np.sqrt((agree @ agree * agree).sum(axis=2).max(axis=1))


def _differences(values: np.ndarray) -> np.ndarray:
    return values[:, None, :] - values[:, :, None]
