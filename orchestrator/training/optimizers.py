"""A recipe's optimiser and its schedule."""

import math
from itertools import chain

import torch
from torch import nn, optim

from orchestrator.study.recipe import ResolvedRecipe

WARM_UP_SHARE = 0.1
PLATEAU_PATIENCE = 3
PLATEAU_FACTOR = 0.2


def optimizer_for(recipe: ResolvedRecipe, network: nn.Module, head: nn.Module) -> optim.Optimizer:
    """Biases and normalisation layers are not decayed."""
    fresh = set(head[-1].parameters() if recipe.head == "original" else head.parameters())  # type: ignore[index]
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in network.parameters():
        if parameter.requires_grad:
            lr = recipe.lr * (recipe.head_lr_scale if parameter in fresh else 1)
            groups.setdefault((lr, recipe.weight_decay * (parameter.ndim > 1)), []).append(parameter)
    options = [
        {"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()
    ]
    if recipe.optimizer == "sgd":
        sgd = optim.SGD(options, momentum=recipe.momentum, fused=True)
        # Left to torch, these stay uninitialised when a first step in float16 overflows and is skipped.
        for parameter in chain(*groups.values()) if recipe.momentum else ():
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    adam = optim.AdamW if recipe.optimizer == "adamw" else optim.Adam
    return adam(options, betas=(recipe.momentum, 0.999), fused=True)


class Schedule:
    """The factor on every group's rate. `plateau` watches the validation loss."""

    def __init__(self, recipe: ResolvedRecipe, optimizer: optim.Optimizer, steps: int) -> None:
        self.kind, self.optimizer, self.steps = recipe.schedule, optimizer, steps
        self.rates = [group["lr"] for group in optimizer.param_groups]

    def apply(self, step: int, losses: list[float]) -> float:
        factor = 1.0
        if self.kind == "cosine":
            factor = _cosine(step, self.steps)
        elif self.kind == "plateau":
            factor = PLATEAU_FACTOR ** _plateaus(losses)
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
        return factor


def _cosine(step: int, steps: int) -> float:
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    if step < warm_up:
        return (step + 1) / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2


def _plateaus(losses: list[float]) -> int:
    """Counted from the history, so that a resumed trial needs no state of the schedule's."""
    count, waited, lowest = 0, 0, math.inf
    for loss in losses:
        waited, lowest = (0, loss) if loss < lowest else (waited + 1, lowest)
        if waited == PLATEAU_PATIENCE:
            count, waited = count + 1, 0
    return count
