"""The pictures that `predict --explain` writes: a photo, and beside it the same photo under its heat map."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from orchestrator.data.sources.files import OVERLAY_SUFFIX
from orchestrator.errors import UserError
from orchestrator.files import replacing
from orchestrator.hashing import key_of
from orchestrator.inference.gradcam import GradCam
from orchestrator.inference.model import Model
from orchestrator.inference.photos import decoded

SIDE = 448
OPACITY = 0.6
SIGNATURE = b"orchestrate predict --explain"


class Overlays:
    def __init__(self, model: Model, folder: Path) -> None:
        self.model, self.folder, self._cam = model, folder.expanduser(), GradCam(model.saved)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from None

    def write(self, photo: Path) -> Path:
        shown = _in_proportion(photo)
        both = np.hstack([shown, _blended(shown, self._cam.heat(self.model.pixels(photo)))])
        target = next(filter(_may_write, (self.folder / name for name in overlay_names(photo))))
        try:
            with replacing(target) as scratch:
                Image.fromarray(both).save(scratch, "JPEG", quality=90, comment=SIGNATURE)
        except OSError as error:
            raise self._unwritable(error) from None
        return target

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(f"Cannot write to {self.folder}: {error.strerror}. Give --explain another folder.")


def overlay_names(photo: Path) -> Iterator[str]:
    """The photo's folder and name, and a hash of its path that keeps photos of one name apart. Then with numbers."""
    words = f"{photo.absolute().parent.name}-{photo.stem}".encode(errors="replace")[-150:]
    stem = f"{words.decode(errors='ignore').lstrip('.')}-{key_of(str(photo.resolve()))[:8]}"
    yield stem + OVERLAY_SUFFIX
    yield from (f"{stem}-{number}{OVERLAY_SUFFIX}" for number in itertools.count(2))


def _may_write(file: Path) -> bool:
    """Whether the name is free, or holds an earlier overlay."""
    try:
        with Image.open(file, formats=["JPEG"]) as image:
            return image.info.get("comment") == SIGNATURE
    except OSError:
        return not os.path.lexists(file)


def _in_proportion(photo: Path) -> np.ndarray:
    picture = decoded(photo, SIDE)
    on_its_side = picture.orientation in range(5, 9)
    sides = (picture.height, picture.width) if on_its_side else (picture.width, picture.height)
    size = [max(1, SIDE * side // max(sides)) for side in sides]
    return cv2.resize(picture.square(SIDE), size, interpolation=cv2.INTER_AREA)


def _blended(shown: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """The heat map over the photo in grey, so that a yellow or brown leaf cannot pass for heat."""
    heat = cv2.resize(heat, shown.shape[1::-1], interpolation=cv2.INTER_CUBIC).clip(0, 1)
    colours = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    grey = cv2.cvtColor(shown, cv2.COLOR_RGB2GRAY)[..., None]
    return (OPACITY * colours + (1 - OPACITY) * grey).astype(np.uint8)
