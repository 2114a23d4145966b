"""How the weights change: a recipe's optimiser, its schedule, and the running average that gets validated."""

import copy
import math
from fnmatch import fnmatchcase
from itertools import chain

import torch
from torch import Tensor, nn, optim

from orchestrator.study.recipe import ResolvedRecipe

WARM_UP_SHARE = 0.1
PLATEAU_PATIENCE = 3
PLATEAU_FACTOR = 0.2
# The average leans on about the last sixth of the steps so far, however long the trial is.
RECENCY = 6


def parameter_groups(
    recipe: ResolvedRecipe, network: nn.Module, head: nn.Module, undecayed: set[Tensor]
) -> dict[tuple[float, float], dict[str, nn.Parameter]]:
    """The trained parameters by name, grouped by rate and decay. Biases and normalisation layers are not decayed."""
    fresh = set(head[-1].parameters() if recipe.head == "original" else head.parameters())  # type: ignore[index]
    groups: dict[tuple[float, float], dict[str, nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            lr = recipe.lr * (recipe.head_lr_scale if parameter in fresh else 1)
            decay = recipe.weight_decay * (parameter.ndim > 1 and parameter not in undecayed)
            groups.setdefault((lr, decay), {})[name] = parameter
    return groups


def _undecayed(network: nn.Module) -> set[Tensor]:
    """The parameters that timm's `no_weight_decay()` names, such as a ViT's position embedding."""
    return {
        parameter
        for module in network.modules()
        for pattern in getattr(module, "no_weight_decay", tuple)()
        for name, parameter in module.named_parameters()
        if fnmatchcase(name, pattern)
    }


def optimizer_for(recipe: ResolvedRecipe, network: nn.Module, head: nn.Module) -> optim.Optimizer:
    """The recipe's optimiser, with all its state in place, for a network that is already on its device.

    Torch would make the state in the first step. That step could then run out of memory halfway, and SGD's state
    would stay uninitialised if it overflowed in float16.
    """
    groups = parameter_groups(recipe, network, head, _undecayed(network))
    options = [
        {"params": list(members.values()), "lr": lr, "weight_decay": decay}
        for (lr, decay), members in groups.items()
    ]
    optimizer: optim.Optimizer
    if recipe.optimizer == "sgd":
        optimizer = optim.SGD(options, momentum=recipe.momentum, fused=True)
        moments = ["momentum_buffer"] if recipe.momentum else []
    else:
        adam = optim.AdamW if recipe.optimizer == "adamw" else optim.Adam
        on_gpu = next(network.parameters()).is_cuda
        optimizer = adam(options, betas=(recipe.momentum, 0.999), fused=True, capturable=on_gpu)
        moments = ["exp_avg", "exp_avg_sq"]
    for parameter in chain.from_iterable(members.values() for members in groups.values()):
        optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
        if recipe.optimizer != "sgd":
            optimizer.state[parameter]["step"] = parameter.new_zeros(())
    return optimizer


class Schedule:
    """Sets every group's rate for a step. `plateau` watches the validation loss."""

    def __init__(self, recipe: ResolvedRecipe, optimizer: optim.Optimizer, steps: int) -> None:
        self.kind, self.groups, self.steps = recipe.schedule, optimizer.param_groups, steps
        self.rates = [group["lr"] for group in self.groups]
        for group in self.groups:
            if (first := group["params"][0]).is_cuda:  # A CUDA graph would hold a plain number fixed.
                group["lr"] = first.new_tensor(group["lr"])

    def apply(self, step: int, losses: list[float]) -> float:
        """Returns the factor on the recipe's rates."""
        factor = 1.0
        if self.kind == "cosine":
            factor = _cosine(step, self.steps)
        elif self.kind == "plateau":
            factor = PLATEAU_FACTOR ** _plateaus(losses)
        for group, rate in zip(self.groups, self.rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor
        return factor


def _cosine(step: int, steps: int) -> float:
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    if step < warm_up:
        return (step + 1) / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2


def _plateaus(losses: list[float]) -> int:
    """How often the loss has stalled. It is counted from the history, so a checkpoint needs no schedule."""
    count, waited, lowest = 0, 0, math.inf
    for loss in losses:
        waited, lowest = (0, loss) if loss < lowest else (waited + 1, lowest)
        if waited == PLATEAU_PATIENCE:
            count, waited = count + 1, 0
    return count


class Average:
    """A copy of the network that holds a running average of its weights, and of each batch's batch-norm statistics.

    Torch's own running statistics lag the weights, and after a few dozen steps are still partly ImageNet's.
    """

    def __init__(self, trained: nn.Module) -> None:
        for layer in trained.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.momentum = 1.0
        self.network = copy.deepcopy(trained)
        self.sources, self.targets = _changing(trained), _changing(self.network)
        self.network.requires_grad_(False)

    def update(self, step: int) -> None:
        torch._foreach_lerp_(self.targets, self.sources, RECENCY / (step + RECENCY))


def _changing(network: nn.Module) -> tuple[Tensor, ...]:
    weights = [weight.detach() for weight in network.parameters() if weight.requires_grad]
    return *weights, *(buffer for buffer in network.buffers() if buffer.is_floating_point())
