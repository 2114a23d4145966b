"""How alike two photos of a leaf look: in colour, and in outline, veins and lesions at the best angle.

The leaf is cut out by its greenness and stretched to a disc, which undoes its place, its size and most of the
camera's tilt. Sampled on rings, a turn of the leaf becomes a shift, so one FFT compares all angles at once.
"""

import cv2
import numpy as np

SIDE = 128
DISC = 96
RINGS, ANGLES, LAYERS = 16, 64, 5
COLOUR_BINS, COLOUR_RANGES = [6, 24, 24], [0, 256, 72, 168, 90, 186]
# The length to which each layer and histogram is scaled before it is rounded to bytes.
PATTERN_LENGTH, COLOUR_LENGTH = 600, 255
FIELDS = [
    ("pattern", np.int8, (LAYERS * RINGS, ANGLES)),
    ("colours", np.uint8, (2, int(np.prod(COLOUR_BINS)))),
]
# With these weights, a likeness is roughly the log odds that two photos show one leaf, plus a constant.
PATTERN_WEIGHT, LEAF_COLOUR_WEIGHT, SCENE_COLOUR_WEIGHT = 4.0, 1.7, 0.9


def describe(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `FIELDS` of a picture of `SIDE` × `SIDE`: the leaf's pattern, and its and the scene's colours."""
    leaf, lab = _leaf_mask(picture), cv2.cvtColor(picture, cv2.COLOR_RGB2LAB)
    counts = [cv2.calcHist([lab], [0, 1, 2], mask, COLOUR_BINS, COLOUR_RANGES) for mask in (leaf, None)]
    colours = _scaled(np.sqrt(counts), COLOUR_LENGTH)
    pattern = _scaled(_on_rings(_layers(*_as_disc(picture, leaf))), PATTERN_LENGTH).clip(-127, 127)
    return pattern.reshape(-1, ANGLES), colours


def likeness(descriptions: np.ndarray) -> np.ndarray:
    """A score for every pair. Only differences between scores have a meaning."""
    from scipy import fft

    scores = np.zeros((len(descriptions),) * 2, np.float32)
    for kind, weight in enumerate((LEAF_COLOUR_WEIGHT, SCENE_COLOUR_WEIGHT)):
        colours = used_columns(descriptions["colours"][:, kind])
        products = colours @ colours.T
        lengths = np.sqrt(products.diagonal()).clip(1)
        scores -= weight * np.log(1.005 - products / np.outer(lengths, lengths))
    spectra = fft.rfft(descriptions["pattern"] / np.float32(PATTERN_LENGTH)).transpose(2, 0, 1).copy()
    conjugates = spectra.conj().transpose(0, 2, 1)
    for start in range(0, len(scores), 32):
        rows = slice(start, start + 32)
        by_angle = fft.irfft(spectra[:, rows] @ conjugates[:, :, start:], axis=0)
        scores[rows, start:] += PATTERN_WEIGHT * by_angle.max(axis=0)
    return np.triu(scores, 1) + np.triu(scores, 1).T


def used_columns(histograms: np.ndarray) -> np.ndarray:
    """The histograms as floats, without the many bins that all of them leave empty."""
    return histograms.compress(histograms.any(axis=0), axis=1).astype(np.float32)


def _leaf_mask(picture: np.ndarray) -> np.ndarray:
    """255 within the largest patch that is greener than the rest, or everywhere if there is none."""
    red, green, blue = cv2.split(_blur(picture, 1).astype(np.float32))
    greenness = np.clip(128 + 240 * (2 * green - red - blue) / (red + green + blue + 96), 0, 255)
    levels = greenness.astype(np.uint8)
    middle = cv2.threshold(levels, 0, 1, cv2.THRESH_OTSU)[0]
    # Glare and shade make a leaf less green, so the cut is moved towards the ground's level.
    ground = np.median(lower) if len(lower := levels[levels <= middle]) else middle
    mask = (levels > 0.6 * middle + 0.4 * ground).astype(np.uint8)
    mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    outlines = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    mask = np.zeros_like(mask)
    cv2.drawContours(mask, sorted(outlines, key=cv2.contourArea)[-1:], -1, 255, cv2.FILLED)
    mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    return mask if np.count_nonzero(mask) > mask.size // 100 else np.full_like(mask, 255)


def _as_disc(picture: np.ndarray, leaf: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The picture and the mask, warped so that the leaf is central and equally wide in all directions."""
    moments = cv2.moments(leaf, True)
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    spread = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
    variances, axes = np.linalg.eigh(spread / moments["m00"])
    stretch = axes * np.sqrt(variances) @ axes.T * 5.2 / DISC
    warp = np.column_stack([stretch, centre - stretch.sum(axis=1) * (DISC - 1) / 2])
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    return (
        cv2.warpAffine(picture, warp, (DISC, DISC), flags=flags, borderMode=cv2.BORDER_REPLICATE),
        cv2.warpAffine(leaf, warp, (DISC, DISC), flags=flags) / np.float32(255),
    )


def _layers(picture: np.ndarray, leaf: np.ndarray) -> list[np.ndarray]:
    """Outline, veins, red and blue marks, and roughness. As differences of logarithms, they ignore exposure."""
    inside = cv2.erode(leaf, np.ones((5, 5), np.uint8))
    cover = {sigma: _blur(inside, sigma) + 1e-3 for sigma in (0.5, 1, 1.5, 3, 6)}

    def band(plane: np.ndarray, fine: float, coarse: float) -> np.ndarray:
        plane = (plane - cv2.mean(plane, (inside > 0).view(np.uint8))[0]) * inside
        return (_blur(plane, fine) / cover[fine] - _blur(plane, coarse) / cover[coarse]) * inside

    def evened(plane: np.ndarray) -> np.ndarray:
        energy = plane * plane
        return plane / np.sqrt(_blur(energy, 6) + 0.2 * energy.mean() + 1e-8)

    red, green, blue = cv2.split(np.log(picture + np.float32(10)))
    return [
        _blur(leaf, 1) - _blur(leaf, 4),
        evened(band(green, 1, 3)),
        band(red - green, 1.5, 6),
        evened(band(blue - green, 1, 3)),
        band(np.sqrt(np.abs(band(green, 0.5, 1.5))), 1.5, 6),
    ]


def _on_rings(layers: list[np.ndarray]) -> np.ndarray:
    """Layers × rings × angles, with each ring centred on zero and weighted by its length."""
    radii = (np.arange(RINGS)[:, None] + 1) * 0.47 * DISC / RINGS
    places = radii * np.exp(2j * np.pi * np.arange(ANGLES) / ANGLES) + (DISC - 1) / 2 * (1 + 1j)
    x, y = places.real.astype(np.float32), places.imag.astype(np.float32)
    rings = np.stack([cv2.remap(layer, x, y, cv2.INTER_LINEAR) for layer in layers])
    return (rings - rings.mean(axis=2, keepdims=True)) * np.sqrt(radii)


def _scaled(arrays: np.ndarray, length: int) -> np.ndarray:
    """Each array as a flat row of whole numbers, of about this length. One that is only rounding noise is zero."""
    rows = arrays.reshape(len(arrays), -1)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.rint(rows * length / np.where(lengths > 1e-2, lengths, np.inf))


def _blur(plane: np.ndarray, sigma: float) -> np.ndarray:
    width = 2 * round(2.5 * sigma) + 1
    return cv2.GaussianBlur(plane, (width, width), sigma)
