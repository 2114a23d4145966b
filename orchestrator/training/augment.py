"""Augmentation of a whole batch on its device, with one resampling."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.study.recipe import Augmentation

_PADDING = {"reflect": "reflection", "nearest": "border", "black": "zeros"}


def as_input(pixels: Tensor) -> Tensor:
    """N × H × W × 3 bytes to what a network takes: N × 3 × H × W between 0 and 1, channels last in memory."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)


def draw(random: np.random.Generator, images: int) -> np.ndarray:
    """A row of uniform numbers for each image, so that neither ranks nor micro-batches change what it gets."""
    return random.random((images, 10))


def augment(images: Tensor, ranges: Augmentation, draws: np.ndarray) -> Tensor:
    return transform(images, ranges, torch.from_numpy(amounts(ranges, draws)).to(images.device))


def amounts(ranges: Augmentation, draws: np.ndarray) -> np.ndarray:
    """What the draws mean for each image: the six numbers of an affine map, then a factor on its brightness."""
    low, high = ranges.brightness
    columns = [_matrices(draws, ranges).reshape(-1, 6), low + (high - low) * draws[:, 9]]
    return np.column_stack(columns).astype(np.float32, order="C")


def transform(images: Tensor, ranges: Augmentation, amounts: Tensor) -> Tensor:
    """Applies `amounts`. On a GPU no branch depends on their values, so a CUDA graph can hold this."""
    matrices = amounts[:, :6].reshape(-1, 2, 3).contiguous()
    if _moves(ranges) if images.is_cuda else (matrices != torch.eye(2, 3)).any():
        grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
        images = functional.grid_sample(images, grid, padding_mode=_PADDING[ranges.fill], align_corners=False)
    if ranges.brightness != (1, 1):
        images = (images * amounts[:, 6].view(-1, 1, 1, 1)).clamp_(0, 1)
    return images.contiguous(memory_format=torch.channels_last)


def _moves(ranges: Augmentation) -> bool:
    geometry = ranges.rotate, ranges.right_angles, ranges.zoom, ranges.shift, ranges.shear
    return any(geometry) or ranges.flip != "none"


def _matrices(draws: np.ndarray, ranges: Augmentation) -> np.ndarray:
    """For each image, the map from an output position to an input position. Both run from −1 to 1."""
    rotate, zoom, shear, shift_x, shift_y = (2 * draws[:, :5] - 1).T
    angle = np.radians(rotate * ranges.rotate + 90 * np.floor(4 * draws[:, 5]) * ranges.right_angles)
    scale = 1 + zoom * ranges.zoom
    x = scale * np.where((draws[:, 6] < 0.5) & (ranges.flip in ("horizontal", "both")), -1, 1)
    y = scale * np.where((draws[:, 7] < 0.5) & (ranges.flip in ("vertical", "both")), -1, 1)
    cos, sin, slant = np.cos(angle), np.sin(angle), shear * ranges.shear
    rows = [
        [x * cos, y * (slant * cos - sin), 2 * shift_x * ranges.shift],
        [x * sin, y * (slant * sin + cos), 2 * shift_y * ranges.shift],
    ]
    return np.moveaxis(np.array(rows), -1, 0)
