"""The `loss` setting: functions from logits and labels to a loss for each image."""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.errors import UserError
from orchestrator.study.code import Code, explained
from orchestrator.study.recipe import Recipe

CONTRACT = "It must take logits and labels, and return one loss for each image (reduction='none')."


def cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float = 0) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)


def focal(logits: Tensor, labels: Tensor, gamma: float = 2, label_smoothing: float = 0) -> Tensor:
    """Cross-entropy that counts an image the less, the surer the network is of its right class."""
    if gamma < 0:
        raise UserError(f"loss.gamma cannot be {gamma}: it should be 0 or more.")
    # At 0, a power below 1 has no finite gradient.
    doubt = (-torch.expm1(-cross_entropy(logits, labels))).clamp(min=1e-12)
    return doubt**gamma * cross_entropy(logits, labels, label_smoothing)


BUILT_IN: dict[str, Callable[..., Tensor]] = {"cross_entropy": cross_entropy, "focal": focal}


def named(recipe: Recipe, code: Code | None) -> Callable[..., Tensor]:
    return code.function() if code else BUILT_IN[recipe.loss]


def smooths(function: Callable[..., Tensor]) -> bool:
    return "label_smoothing" in inspect.signature(function).parameters


def loss_for(recipe: Recipe, code: Code | None) -> Callable[[Tensor, Tensor], Tensor]:
    """The recipe's loss, with its arguments."""
    function = named(recipe, code)
    smoothing = {"label_smoothing": recipe.label_smoothing} if smooths(function) else {}
    return partial(function, **recipe.arguments("loss"), **smoothing)


def check(recipe: Recipe, code: Code | None, classes: int) -> None:
    """Tries the loss and its gradient on made-up logits."""
    images = classes + 1
    logits = torch.linspace(-1, 1, images * classes).view(images, classes).requires_grad_()
    with explained(f"{recipe.loss} raised", CONTRACT), torch.enable_grad():
        each = loss_for(recipe, code)(logits, torch.arange(images) % classes)
        if not isinstance(each, Tensor) or each.shape != (images,):
            found = f"shape {tuple(each.shape)}" if isinstance(each, Tensor) else type(each).__name__
            raise UserError(f"{recipe.loss} returned {found} for {images} images. {CONTRACT}")
        if not each.requires_grad:
            raise UserError(f"{recipe.loss} has no gradient. Compute it from the logits, with torch.")
        each.sum().backward()
