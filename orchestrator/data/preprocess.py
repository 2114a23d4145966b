"""The `preprocess` setting: functions from an RGB uint8 image to another of the same size."""

from collections.abc import Callable
from functools import cache, partial

import cv2
import numpy as np

from orchestrator.data.segmentation import leaf_mask
from orchestrator.errors import UserError, did_you_mean
from orchestrator.study.code import CodeRef, explained

Preprocessor = Callable[[np.ndarray], np.ndarray]

# Raise it whenever a built-in's pixels change, so that caches and arms made with the old ones are not reused.
VERSION = 2

RED, GREEN, BLUE = range(3)
JET_BANDS = 16
CONTRACT = "It must take an RGB uint8 array and return a uint8 array of the same height and width."


def color(image: np.ndarray) -> np.ndarray:
    return image


def grayscale(image: np.ndarray) -> np.ndarray:
    return _three_channels(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))


def segmented(image: np.ndarray) -> np.ndarray:
    """The leaf on black."""
    return cv2.bitwise_and(image, image, mask=leaf_mask(image))


def green_yellow(image: np.ndarray) -> np.ndarray:
    """Yellows and greens with half as much saturation again; every other pixel exactly as it was."""
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    chosen = cv2.inRange(hsv, (20, 40, 40), (85, 255, 255))
    hsv[..., 1] = cv2.convertScaleAbs(hsv[..., 1], alpha=1.5)
    return cv2.copyTo(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), chosen, image.copy())


def nrbvi(image: np.ndarray) -> np.ndarray:
    return _three_channels(_index(image, RED))


def ngbvi(image: np.ndarray) -> np.ndarray:
    return _three_channels(_index(image, GREEN))


def nrbvi_jet(image: np.ndarray) -> np.ndarray:
    return cv2.applyColorMap(_index(image, RED), _banded_jet())


def ngbvi_jet(image: np.ndarray) -> np.ndarray:
    return cv2.applyColorMap(_index(image, GREEN), _banded_jet())


BUILT_IN: dict[str, Preprocessor] = {
    function.__name__: function
    for function in (color, grayscale, segmented, green_yellow, nrbvi, ngbvi, nrbvi_jet, ngbvi_jet)
}


def preprocessor(name: str) -> Preprocessor:
    """The function that a built-in's name or `file.py:function` stands for. It never changes its input."""
    return BUILT_IN[name] if name in BUILT_IN else partial(_checked, _own(name).read().function(), name)


def preprocess_key(name: str) -> str:
    """An identity that changes when the pixels may, and not when a user's file is moved."""
    return f"{name}-v{VERSION}" if name in BUILT_IN else _own(name).read().key


def _own(name: str) -> CodeRef:
    if not (ref := CodeRef.parse(name)):
        hint = did_you_mean(name, BUILT_IN)
        raise UserError(f"Unknown preprocess '{name}'. {hint} Your own is written as file.py:function.")
    return ref


def _checked(function: Callable[[np.ndarray], object], name: str, image: np.ndarray) -> np.ndarray:
    """What the user's function makes of a copy of the image."""
    with explained(f"preprocess: {name} raised", CONTRACT):
        result = function(image.copy())
    if not isinstance(result, np.ndarray):
        raise UserError(f"preprocess: {name} returned {type(result).__name__}, not an array. {CONTRACT}")
    if result.dtype != np.uint8:
        remedy = "Scale the values to 0–255 and end with .astype('uint8')."
        raise UserError(f"preprocess: {name} returned {result.dtype} values, not uint8. {remedy}")
    if result.shape not in (image.shape, image.shape[:2]):
        remedy = f"Return shape {image.shape}, or {image.shape[:2]} for a grey image."
        raise UserError(f"preprocess: {name} returned shape {result.shape}. {remedy}")
    return np.dstack([result] * 3) if result.ndim == 2 else np.ascontiguousarray(result)


def _index(image: np.ndarray, channel: int) -> np.ndarray:
    """How far `channel` exceeds blue, as a share of the image's largest excess, from 0 to 255."""
    excess = cv2.subtract(image[..., channel], image[..., BLUE])  # Saturates: negatives become 0.
    return cv2.convertScaleAbs(excess, alpha=255 / max(int(excess.max()), 1))


def _three_channels(grey: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)


@cache
def _banded_jet() -> np.ndarray:
    """An RGB colour for each grey level, in equal solid bands that reach both ends of the palette."""
    levels = np.linspace(0, 255, JET_BANDS).round().astype(np.uint8).repeat(256 // JET_BANDS)
    return cv2.cvtColor(cv2.applyColorMap(levels[:, None], cv2.COLORMAP_JET), cv2.COLOR_BGR2RGB)
