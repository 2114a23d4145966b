"""Random crops, colour jitter, random erasing, mixup and CutMix, for a whole batch on its device.

The versions in timm and torchvision draw on the host and branch on the result, which a CUDA graph would fix
for good. Here the host only makes a row of amounts for each image.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.study.recipe import PIXEL_REGULARISERS, Recipe

CROP, JITTER, ERASED, PASTED, BLEND = slice(0, 6), slice(6, 9), slice(9, 13), slice(13, 17), 17
"""The columns of the amounts. A box is its left, top, right and bottom, as shares of the side."""
CROP_ASPECT, ERASED_ASPECT, ERASED_AREA = 4 / 3, 3.3, (0.02, 1 / 3)
GREY = 0.5


def in_use(recipe: Recipe) -> bool:
    return any(getattr(recipe, name) for name in PIXEL_REGULARISERS)


def draw_amounts(recipe: Recipe, random: np.random.Generator, images: int) -> np.ndarray:
    amounts = np.zeros((images, BLEND + 1), np.float32)
    left, top, right, bottom = _boxes(
        random, random.uniform(1 - recipe.random_crop, 1, images), CROP_ASPECT
    ).T
    zero = np.zeros(images)
    amounts[:, CROP] = np.column_stack(
        [right - left, zero, left + right - 1, zero, bottom - top, top + bottom - 1]
    )
    amounts[:, JITTER] = 1 + recipe.color_jitter * random.uniform(-1, 1, (images, 3))
    erased = random.uniform(*ERASED_AREA, images) * (random.random(images) < recipe.random_erasing)
    amounts[:, ERASED] = _boxes(random, erased, ERASED_ASPECT)
    # With both, each image gets one or the other.
    pastes = random.random(images) < (0.5 if recipe.mixup and recipe.cutmix else bool(recipe.cutmix))
    pasted, blended = (random.beta(a, a, images) if a else zero for a in (recipe.cutmix, recipe.mixup))
    amounts[:, PASTED], amounts[:, BLEND] = _boxes(random, pasted * pastes, 1), blended * ~pastes
    return amounts


def regularise(images: Tensor, recipe: Recipe, amounts: Tensor) -> tuple[Tensor, Tensor | None]:
    """The images and, if they are mixed, the share of each that comes from the image before it."""
    if recipe.random_crop:
        grid = functional.affine_grid(
            amounts[:, CROP].reshape(-1, 2, 3), list(images.shape), align_corners=False
        )
        images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    if recipe.color_jitter:
        brightness, contrast, saturation = amounts[:, JITTER, None, None, None].unbind(1)
        images = (images * brightness).clamp(0, 1)
        images = _grey(images).mean((2, 3), keepdim=True).lerp(images, contrast).clamp(0, 1)
        images = _grey(images).lerp(images, saturation).clamp(0, 1)
    if recipe.random_erasing:
        images = images.masked_fill(_inside(amounts[:, ERASED], images), GREY)
    shares = None
    if recipe.mixup or recipe.cutmix:
        weights = _inside(amounts[:, PASTED], images) + amounts[:, BLEND, None, None, None]
        images, shares = images.lerp(images.roll(1, 0), weights), weights.mean((1, 2, 3))
    return images.contiguous(memory_format=torch.channels_last), shares


def epoch_rows(
    recipe: Recipe, random: np.random.Generator, rows: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """An epoch's images in order. Balanced, each class has an equal share, and repeats none before it must."""
    if recipe.sampling == "balanced":
        classes = random.permutation(np.unique(labels[rows]))
        counts = map(len, np.array_split(rows, len(classes)))
        drawn = [
            np.resize(random.permutation(rows[labels[rows] == c]), n)
            for c, n in zip(classes, counts, strict=True)
        ]
        rows = np.concatenate(drawn)
    return random.permutation(rows)


def _boxes(random: np.random.Generator, areas: np.ndarray, most_aspect: float) -> np.ndarray:
    """Boxes of these areas, each wholly inside the image."""
    stretch = np.sqrt(most_aspect) ** random.uniform(-1, 1, len(areas))
    widths = np.clip(np.sqrt(areas) * stretch, np.maximum(areas, 1e-9), 1)
    sides = np.column_stack([widths, areas / widths])
    corners = random.random(sides.shape) * (1 - sides)
    return np.hstack([corners, corners + sides])


def _inside(boxes: Tensor, images: Tensor) -> Tensor:
    side = images.shape[-1]
    centres = (torch.arange(side, device=images.device) + 0.5) / side
    across, down = ((boxes[:, :2, None] <= centres) & (centres < boxes[:, 2:, None])).unbind(1)
    return down[:, None, :, None] & across[:, None, None, :]


def _grey(images: Tensor) -> Tensor:
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
