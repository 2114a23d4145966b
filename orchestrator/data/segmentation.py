"""Which pixels of a photograph are leaf.

Green pixels are leaf. What is not green along the picture's rim shows the backdrop, and whatever is
browner or greener than that is leaf too, which keeps dead tissue at a leaf's edge. Being darker counts for
nothing, so that shadows go with the backdrop.
"""

import cv2
import numpy as np

# Masks are found at one size, so that they do not depend on the model's input size.
SIDE = 128
RIM = 4

# In units of Lab's a (green to red) and b (blue to yellow).
MIN_GREEN = 3
MIN_WARMTH = 10
MARGIN = 12

MIN_BACKDROP_SHARE = 0.15
MIN_PIECE_SHARE = 0.05


def leaf_mask(image: np.ndarray) -> np.ndarray:
    """255 on the leaf, lesions included, and 0 elsewhere. Where no leaf stands out, everything is kept."""
    small = cv2.resize(image, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    lab = cv2.cvtColor(small, cv2.COLOR_RGB2Lab).astype(np.float32)
    lightness, a, b = cv2.split(cv2.GaussianBlur(lab, (3, 3), 0.6))
    mask = _find_leaf(lightness, a - 128, b - 128)
    return (cv2.resize(mask, (image.shape[1], image.shape[0])) > 127) * np.uint8(255)


def _find_leaf(lightness: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    everything = np.full((SIDE, SIDE), 255, np.uint8)
    green = (a < -MIN_GREEN) & (b - 2 * a > MIN_WARMTH)  # Bluish leaves pass, and the sky does not.
    rim = np.pad(np.zeros((SIDE - 2 * RIM, SIDE - 2 * RIM), bool), RIM, constant_values=True)
    backdrop = rim & ~green
    if backdrop.sum() < MIN_BACKDROP_SHARE * rim.sum():  # A close-up, or leaves before more leaves.
        return everything

    light = np.minimum((lightness + 1) / (np.median(lightness[backdrop]) + 1), 1)
    browner, greener = (_excess(plane, backdrop, light) for plane in (b + a, b - a))
    outlines = _outlines(green | (browner > 1) | (greener > 1))
    if not outlines:
        return everything

    # A bite out of the outline is often a dull lesion, so there half the evidence is enough, shade or not.
    bites = _filled([cv2.convexHull(outline) for outline in outlines]) > 0
    dull = _excess(b + a, backdrop, light=1) > 0.5
    return _filled(_outlines((_filled(outlines) > 0) | (bites & dull)))


def _excess(plane: np.ndarray, backdrop: np.ndarray, light: np.ndarray | float) -> np.ndarray:
    """How far each pixel lies above the backdrop: 1 is just clear of it, and a mottled one takes more."""
    typical = np.median(plane[backdrop])
    spread = np.median(np.abs(plane[backdrop] - typical))
    expected = np.maximum(typical, typical * light)  # Shade makes a blue backdrop less blue.
    return (plane - expected) / (MARGIN + 3 * spread)


def _outlines(chosen: np.ndarray) -> list[np.ndarray]:
    """The outer edges of the sizeable pieces, once specks are removed and cracks closed."""
    mask: np.ndarray = chosen.astype(np.uint8)
    for operation, width in ((cv2.MORPH_OPEN, 3), (cv2.MORPH_CLOSE, 7)):
        mask = cv2.morphologyEx(mask, operation, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (width, width)))
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    smallest = MIN_PIECE_SHARE * max(map(cv2.contourArea, outlines), default=0)
    return [outline for outline in outlines if cv2.contourArea(outline) >= smallest]


def _filled(outlines: list[np.ndarray]) -> np.ndarray:
    mask = np.zeros((SIDE, SIDE), np.uint8)
    for outline in outlines:  # Drawn in one call, overlapping hulls would cancel out.
        cv2.fillPoly(mask, [outline], 255)
    return mask
