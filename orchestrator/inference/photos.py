"""What `predict` accepts, as one flat list of photos."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from orchestrator.data.images import Picture, UnreadableImage, decode, find_images
from orchestrator.errors import UserError

Photo = Path | bytes | Image.Image | np.ndarray
Photos = str | os.PathLike[str] | Photo | Iterable[Any]
OVERLAY_SUFFIX = ".gradcam.jpg"


def gather(images: Photos) -> list[Photo]:
    if isinstance(images, str | os.PathLike):
        path = Path(images)
        found = find_images(path) if os.path.isdir(path) else []  # noqa: PTH112 - Path's can raise
        return [file for file in found if not file.name.endswith(OVERLAY_SUFFIX)] or [path]
    if isinstance(images, bytes | Image.Image):
        return [images]
    if isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype.kind not in "OU":
        return [images]
    if isinstance(images, Iterable) and not isinstance(images, io.IOBase):
        items: Iterable[Any] = images
        return [photo for item in items for photo in gather(item)]
    raise UserError(
        f"Cannot read {type(images).__name__} as an image. "
        "Give paths, folders, the bytes of files, PIL images or NumPy arrays of uint8."
    )


def decoded(photo: Photo, size: int) -> Picture:
    if isinstance(photo, Path) and os.path.isdir(photo):  # noqa: PTH112
        raise UnreadableImage(str(photo), "the folder holds no images")
    return decode(io.BytesIO(photo) if isinstance(photo, bytes) else photo, size)
