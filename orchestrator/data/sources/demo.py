"""The `demo` data set: synthetic leaves, healthy or with one of four kinds of lesion."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

# Raise it whenever the pictures change, so that cached copies are drawn again.
DEMO_VERSION = 2

SIZE = 96
PER_CLASS = 120

Colour = tuple[float, ...]
GROUNDS: tuple[Colour, ...] = ((112, 88, 66), (142, 136, 140), (176, 160, 132), (70, 62, 58), (110, 122, 140))


def write_demo(folder: Path) -> None:
    """Write the same JPEGs on every call, in a folder per class."""
    for class_number, label in enumerate(LESIONS):
        (folder / label).mkdir(parents=True, exist_ok=True)
        for number in range(PER_CLASS):
            image = draw_leaf(label, seed=class_number * PER_CLASS + number)
            Image.fromarray(image).save(folder / label / f"{label}_{number:03}.jpg", quality=90)


def draw_leaf(label: str, seed: int) -> np.ndarray:
    """An RGB picture in which the seed decides everything but the kind of lesion."""
    scene, disease = np.random.default_rng(seed).spawn(2)
    outline = _outline(scene)
    blade = _blade(scene, outline)
    LESIONS[label](disease, blade, outline)
    return _photograph(scene, blade, outline)


def _outline(rng: Generator) -> np.ndarray:
    """The edge of a leaf that lies along the x axis: one side from base to tip, then the other back."""
    along = np.linspace(0, 1, 48)
    width = rng.uniform(24, 33) * np.sin(np.pi * along ** rng.uniform(0.6, 0.9)) ** rng.uniform(0.8, 1.1)
    width[::2] *= rng.uniform(0.92, 1)  # Teeth.
    x = 8 + along * (SIZE - 10)
    upper, lower = (np.column_stack([x, SIZE / 2 + side * width * rng.uniform(0.9, 1)]) for side in (-1, 1))
    return np.concatenate([upper, lower[::-1]])


def _blade(rng: Generator, outline: np.ndarray) -> np.ndarray:
    """Green tissue with veins, over the whole canvas; the outline is cut out later."""
    green = (rng.uniform(50, 100), rng.uniform(115, 155), rng.uniform(35, 75))
    blade = _flat(green) * _rgb(1 + 0.06 * _noise(rng, 6) + 0.03 * _noise(rng, 40))
    ends = outline[np.r_[10:44:6, -11:-45:-6]]
    ribs = [np.array([[end[0] - 14, SIZE / 2], end]) for end in ends]
    midrib = np.array([[0, SIZE / 2], [SIZE, SIZE / 2]])
    veins = cv2.polylines(_blank(), [_points(line) for line in (midrib, *ribs)], False, 255, 1, cv2.LINE_AA)
    _paint(blade, veins / np.float32(255) * rng.uniform(0.15, 0.45), (170, 200, 120))
    _paint(blade, _discs(rng, outline, counts=(0, 3), radii=(0.6, 1.3)) * 0.6, (70, 62, 45))  # Harmless dirt.
    return blade


def _healthy(rng: Generator, blade: np.ndarray, outline: np.ndarray) -> None:
    pass


def _leaf_spot(rng: Generator, blade: np.ndarray, outline: np.ndarray) -> None:
    """Small dark spots."""
    spots = _discs(rng, outline, counts=(3, 16), radii=(1.6, 3.2))
    _paint(blade, _blur(spots, 2) * 0.6, (165, 165, 60))
    _paint(blade, spots * rng.uniform(0.75, 1), (48, 32, 24))


def _rust(rng: Generator, blade: np.ndarray, outline: np.ndarray) -> None:
    """Orange pustules, nearly as bright as the leaf, so that they need colour to be seen."""
    pustules = _discs(rng, outline, counts=(3, 16), radii=(1.6, 3.2))
    _paint(blade, pustules * rng.uniform(0.75, 1), (rng.uniform(175, 215), rng.uniform(85, 115), 25))


def _blight(rng: Generator, blade: np.ndarray, outline: np.ndarray) -> None:
    """A few large, ragged, dead patches in a yellow halo."""
    patches = _blur(_discs(rng, outline, counts=(1, 4), radii=(5.5, 12)), 2.5)
    dead = np.clip((patches * (1 + 0.25 * _noise(rng, 20)) - 0.45) * 6, 0, 1)
    _paint(blade, np.minimum(_blur(dead, 3) * 1.5, 0.8), (185, 175, 60))
    _paint(blade, dead * rng.uniform(0.75, 1), (rng.uniform(85, 120), 68, 40))


def _mildew(rng: Generator, blade: np.ndarray, outline: np.ndarray) -> None:
    """Soft patches of white powder."""
    patches = _blur(_discs(rng, outline, counts=(2, 8), radii=(3.5, 8)), 2)
    _paint(
        blade, np.clip(patches * (rng.uniform(0.35, 0.75) + 0.15 * _noise(rng, 48)), 0, 1), (225, 230, 222)
    )


LESIONS: dict[str, Callable[[Generator, np.ndarray, np.ndarray], None]] = {
    "healthy": _healthy,
    "blight": _blight,
    "leaf_spot": _leaf_spot,
    "mildew": _mildew,
    "rust": _rust,
}


def _photograph(rng: Generator, blade: np.ndarray, outline: np.ndarray) -> np.ndarray:
    """The leaf turned and laid on uneven ground, with a shadow, under uneven and tinted light."""
    shape = cv2.fillPoly(_blank(), [_points(outline)], 255, cv2.LINE_AA)
    cv2.line(shape, (0, SIZE // 2), (12, SIZE // 2), 255, 2)  # The stalk.
    pose = cv2.getRotationMatrix2D((SIZE / 2, SIZE / 2), rng.uniform(0, 360), rng.uniform(0.9, 1.2))
    pose[:, 2] = pose[:, 2] + rng.uniform(-7, 7, 2)
    cover = cv2.warpAffine(shape, pose, (SIZE, SIZE)) / np.float32(255)
    blade = cv2.warpAffine(blade, pose, (SIZE, SIZE), borderMode=cv2.BORDER_REPLICATE)

    shadow = _blur(np.roll(cover, rng.integers(-4, 5, 2).tolist(), (0, 1)), 2)
    relief = 1 + 0.12 * _noise(rng, 7) + rng.uniform(0.02, 0.08) * _noise(rng, 36) - 0.35 * shadow
    ground = _flat(GROUNDS[rng.integers(len(GROUNDS))]) * _rgb(relief)
    image = cv2.blendLinear(blade, ground, cover, 1 - cover)
    light = _flat(tuple(rng.uniform(0.94, 1.06, 3))) * _rgb(rng.uniform(0.8, 1.2) + 0.07 * _noise(rng, 3))
    return cv2.multiply(image, light, dtype=cv2.CV_8U)


def _discs(
    rng: Generator, outline: np.ndarray, counts: tuple[int, int], radii: tuple[float, float]
) -> np.ndarray:
    """Cover, from 0 to 1, of discs whose centres lie on the leaf."""
    count = rng.integers(*counts)
    centres = outline[rng.integers(6, len(outline) // 2 - 8, count)]
    centres[:, 1] = SIZE / 2 + (centres[:, 1] - SIZE / 2) * rng.uniform(-0.8, 0.8, count)
    cover = _blank()
    for (x, y), radius in zip(centres, rng.uniform(*radii, count), strict=True):
        cv2.circle(
            cover, (round(x * 4), round(y * 4)), round(radius * 4), 255, cv2.FILLED, cv2.LINE_AA, shift=2
        )
    return cover / np.float32(255)


def _paint(image: np.ndarray, cover: np.ndarray, colour: Colour) -> None:
    cv2.blendLinear(_flat(colour), image, cover, 1 - cover, dst=image)


def _noise(rng: Generator, cells: int) -> np.ndarray:
    """Smooth noise of about unit size, with `cells` bumps across the picture."""
    coarse = rng.standard_normal((cells, cells), np.float32)
    return cv2.resize(coarse, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC)


def _blur(plane: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(plane, (0, 0), sigma)


def _flat(colour: Colour) -> np.ndarray:
    return cv2.merge([np.full((SIZE, SIZE), level, np.float32) for level in colour])


def _rgb(plane: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(plane, cv2.COLOR_GRAY2RGB)


def _blank() -> np.ndarray:
    return np.zeros((SIZE, SIZE), np.uint8)


def _points(line: np.ndarray) -> np.ndarray:
    return line.round().astype(np.int32)
