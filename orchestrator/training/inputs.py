"""Batches for the loop: images, or the features that a frozen backbone made of them."""

import math
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from orchestrator.study.recipe import Augmentation
from orchestrator.training.augment import as_input, augment


class Inputs(Protocol):
    def batch(self, rows: np.ndarray, draws: np.ndarray | None = None) -> Tensor:
        """These rows of the catalogue, augmented if and only if `draws` are given."""


class Images:
    def __init__(self, pixels: Path, ranges: Augmentation, device: torch.device, room: float = 0) -> None:
        """The pixels move to the card if they take at most `room` bytes."""
        self.pixels = np.load(pixels, mmap_mode="r")
        self.ranges, self.device = ranges, device
        fits = device.type == "cuda" and self.pixels.nbytes <= room
        self.resident = _resident(pixels, device) if fits else None

    def batch(self, rows: np.ndarray, draws: np.ndarray | None = None) -> Tensor:
        if self.resident is None:
            images = as_input(upload(self.pixels[rows], self.device))
        else:
            images = as_input(self.resident[upload(rows, self.device)])
        return images if draws is None else augment(images, self.ranges, draws)


class Features:
    def __init__(self, plain: Path, views: list[Path], device: torch.device) -> None:
        self.plain = np.asarray(np.load(plain, mmap_mode="r"))
        self.views = [np.asarray(np.load(view, mmap_mode="r")) for view in views]
        self.device = device

    def batch(self, rows: np.ndarray, draws: np.ndarray | None = None) -> Tensor:
        if draws is None or not self.views:
            return upload(self.plain[rows], self.device)
        picks = (draws[:, 0] * len(self.views)).astype(int)
        drawn = np.stack([self.views[pick][row] for pick, row in zip(picks, rows, strict=True)])
        return upload(drawn, self.device).float()


def chunks(rows: np.ndarray, most: int) -> list[np.ndarray]:
    """The fewest parts of at most `most` rows, all of nearly one size, and never a part of one row."""
    return np.array_split(rows, max(1, min(math.ceil(len(rows) / most), len(rows) // 2)))


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


_on_card: dict[Path, Tensor] = {}


def _resident(pixels: Path, device: torch.device) -> Tensor:
    """One set of pixels stays on the card between trials. The old set goes before the new one comes."""
    if pixels not in _on_card:
        _on_card.clear()
        _on_card[pixels] = torch.from_numpy(np.load(pixels, mmap_mode="c")).to(device)
    return _on_card[pixels]
