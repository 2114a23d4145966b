"""What `predict` accepts, as one flat list of photos."""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from orchestrator.data.images import Picture, UnreadableImage, decode, find_images
from orchestrator.data.sources.files import is_own_output
from orchestrator.errors import UserError

Photo = Path | bytes | Image.Image | np.ndarray
Photos = str | os.PathLike[str] | Photo | torch.Tensor | Iterable[Any]
CHANNELS = (1, 3, 4)


def gather(images: Photos) -> list[Photo]:
    if isinstance(images, str | os.PathLike):
        path = Path(os.path.expanduser(images))  # noqa: PTH111 - Path's raises for a file such as `~leaf.jpg`
        found = find_images(path) if os.path.isdir(path) else []  # noqa: PTH112 - Path's can raise
        return [*found] or [path]
    if isinstance(images, Image.Image):
        return [images]
    if isinstance(images, bytes | bytearray | memoryview):
        return [bytes(images)]
    if isinstance(images, io.BytesIO):  # What upload widgets give, often with nothing left to read.
        return [images.getvalue()]
    if isinstance(images, io.BufferedIOBase | io.RawIOBase) and not images.closed and images.readable():
        return [images.read()]
    if isinstance(images, torch.Tensor) and images.ndim >= 2:
        return gather(_as_array(images))
    if isinstance(images, np.ndarray) and not images.ndim:
        return gather(images.item())
    if isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype.kind not in "OUT":
        return [images]
    # Iterating over a mapping or a data frame gives its keys, which would be taken for paths.
    keyed = isinstance(images, Mapping) or hasattr(images, "columns")
    if isinstance(images, Iterable) and not (keyed or isinstance(images, io.IOBase | torch.Tensor)):
        items: Iterable[Any] = images
        return [photo for item in items for photo in gather(item)]
    forms = "paths, folders, open files, their bytes, PIL images, or arrays or tensors of uint8"
    wanted = "the column or value that holds the photos" if keyed else forms
    raise UserError(f"Cannot read {type(images).__name__} as an image. Give {wanted}.")


def decoded(photo: Photo, size: int) -> Picture:
    if isinstance(photo, Path):
        if os.path.isdir(photo):  # noqa: PTH112
            raise UnreadableImage(str(photo), "the folder holds no images")
        if is_own_output(photo.name):
            raise UnreadableImage(str(photo), "it is an overlay that `predict --explain` wrote")
    return decode(io.BytesIO(photo) if isinstance(photo, bytes) else photo, size)


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """A tensor as torchvision reads it, or a batch of them, with the channels last."""
    if tensor.dtype != torch.uint8:
        raise UserError(
            f"Cannot read a tensor of {tensor.dtype} as an image: the model scales and normalises photos itself. "
            "Give uint8 from 0 to 255, as torchvision.io.decode_image does, or give the files."
        )
    channels_first = tensor.ndim > 2 and tensor.shape[-3] in CHANNELS and tensor.shape[-1] not in CHANNELS
    return (tensor.movedim(-3, -1) if channels_first else tensor).numpy(force=True)
