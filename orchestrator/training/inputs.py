"""Batches for the loop: images, or the features that a frozen backbone made of them."""

import math
from collections import deque
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from orchestrator.study.recipe import Augmentation
from orchestrator.training.augment import amounts, as_input, transform

# The host prepares batches while the GPU works on earlier ones. A step has up to three uploads.
UPLOADS_AHEAD = 12

_resident: dict[Path, Tensor] = {}
_uploads: deque[torch.cuda.Event] = deque()


class Inputs:
    """A batch is made in two halves, so that the second can be part of a CUDA graph."""

    def fetch(self, rows: np.ndarray, draws: np.ndarray | None = None) -> list[Tensor]:
        """The host's half: all that these rows need, on the device, with one row of each tensor for each."""
        raise NotImplementedError

    def prepare(self, *fetched: Tensor) -> Tensor:
        """The device's half: what the network takes."""
        raise NotImplementedError

    def batch(self, rows: np.ndarray, draws: np.ndarray | None = None) -> Tensor:
        """These rows of the catalogue, augmented if and only if `draws` are given."""
        return self.prepare(*self.fetch(rows, draws))


class Images(Inputs):
    def __init__(self, pixels: Path, ranges: Augmentation, device: torch.device, room: float = 0) -> None:
        """The pixels move to the GPU, and stay for later trials, if they fit in `room` beside those already there.

        None are evicted for others, or arms that alternate would upload theirs again and again.
        """
        self.path, self.pixels = pixels, np.asarray(np.load(pixels, mmap_mode="r"))
        self.ranges, self.device = ranges, device
        taken = sum(held.nbytes for held in _resident.values())
        if device.type == "cuda" and pixels not in _resident and taken + self.pixels.nbytes <= room:
            with suppress(torch.OutOfMemoryError):
                _resident[pixels] = torch.from_numpy(np.load(pixels, mmap_mode="c")).to(device)

    def fetch(self, rows: np.ndarray, draws: np.ndarray | None = None) -> list[Tensor]:
        if self.device.type != "cuda":
            pixels = torch.from_numpy(self.pixels[rows])
        elif self.path in _resident:
            pixels = _gathered(_resident[self.path], upload(rows, self.device))
        else:
            pixels = _prefetched(self.pixels, rows, self.device)
        return [pixels] if draws is None else [pixels, upload(amounts(self.ranges, draws), self.device)]

    def prepare(self, *fetched: Tensor) -> Tensor:
        images = as_input(fetched[0])
        return transform(images, self.ranges, fetched[1]) if fetched[1:] else images


class Columns:
    """Stored arrays that are read as one, side by side, and stay on disk."""

    def __init__(self, *files: Path) -> None:
        self.arrays = [np.asarray(np.load(file, mmap_mode="r")) for file in files]

    def __getitem__(self, rows: int | slice | np.ndarray) -> np.ndarray:
        parts = [array[rows] for array in self.arrays]
        return np.concatenate(parts, -1) if parts[1:] else parts[0]


class Features(Inputs):
    def __init__(self, plain: Columns, views: list[Columns], device: torch.device) -> None:
        self.plain, self.views, self.device = plain, views, device
        self.exact: dict[int, np.ndarray] = {}
        """The features of the rows that are tested, in full precision."""

    def fetch(self, rows: np.ndarray, draws: np.ndarray | None = None) -> list[Tensor]:
        if draws is None and all(row in self.exact for row in rows.tolist()):
            return [upload(np.array([self.exact[row] for row in rows.tolist()]), self.device)]
        if draws is None or not self.views:
            return [upload(self.plain[rows], self.device)]
        picks = (draws[:, 0] * len(self.views)).astype(int).tolist()
        drawn = np.array([self.views[pick][row] for pick, row in zip(picks, rows.tolist(), strict=True)])
        return [upload(drawn, self.device)]

    def prepare(self, *fetched: Tensor) -> Tensor:
        return fetched[0].float()


def slices(count: int, most: int) -> list[slice]:
    """The fewest slices of at most `most` rows, all of nearly one size, and never a slice of one row."""
    parts = max(1, min(math.ceil(count / most), count // 2))
    size, longer = divmod(count, parts)
    return [slice(*ends) for ends in pairwise(part * size + min(part, longer) for part in range(parts + 1))]


def chunks(rows: np.ndarray, most: int) -> list[np.ndarray]:
    """`rows`, cut by `slices`."""
    return [rows[part] for part in slices(len(rows), most)]


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies to the device without making the host wait for it."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    _keep_pace()
    return tensor.pin_memory().to(device, non_blocking=True)


def evict_pixels() -> bool:
    """Frees the pixels that are on the GPU, and says whether there were any. Batches then come from the host."""
    any_held = bool(_resident)
    _resident.clear()
    return any_held


def _gathered(pixels: Tensor, rows: Tensor) -> Tensor:
    """`pixels[rows]`, moved eight bytes at a time where an image's size allows."""
    flat = pixels.flatten(1)
    words = flat if flat.shape[1] % 8 else flat.view(torch.int64)
    return words[rows].view(torch.uint8).view(-1, *pixels.shape[1:])


def _prefetched(pixels: np.ndarray, rows: np.ndarray, device: torch.device) -> Tensor:
    """Gathers rows into pinned memory, and copies them on a stream of their own, beside the steps under way."""
    _keep_pace()
    pinned = torch.empty((len(rows), *pixels.shape[1:]), dtype=torch.uint8, pin_memory=True)
    pixels.take(rows, axis=0, out=pinned.numpy(), mode="clip")  # The default mode would copy them twice.
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        batch = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    batch.record_stream(computing)
    return batch


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _keep_pace() -> None:
    """Waits while the host is far ahead of the GPU. Batches would pile up, and progress would be reported early."""
    _uploads.append(torch.cuda.current_stream().record_event())
    if len(_uploads) > UPLOADS_AHEAD:
        _uploads.popleft().synchronize()
