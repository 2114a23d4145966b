"""A recipe's network: a backbone, which is timm's or the user's own, and a head."""

import copy
import math
from functools import lru_cache
from typing import Any, Self

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from orchestrator.errors import UnusableSetting
from orchestrator.study.code import Code
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import STRUCTURAL, Recipe, ResolvedRecipe
from orchestrator.training import own_network
from orchestrator.training.backbone import AnyBackbone, Backbone, JoinedBackbones
from orchestrator.training.early_stages import EarlyStages, split_off
from orchestrator.training.job import Job, Weights
from orchestrator.training.network_stages import freeze_early_stages
from orchestrator.training.ridge import Standardize
from orchestrator.training.separable import convert_inception


class Classifier(nn.Module):
    def __init__(self, backbone: AnyBackbone, head: nn.Sequential, frozen: list[nn.Module]) -> None:
        """`frozen` are the parts that stay in evaluation mode, and so keep their batch-norm statistics."""
        super().__init__()
        self.backbone, self.head, self.frozen = backbone, head, frozen

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self.frozen:
            part.eval()
        return self


def build(
    recipe: ResolvedRecipe, classes: int, weights: Weights = (), seed: int = 0, code: Code | None = None
) -> Classifier:
    """All tensors that `weights` do not hold start from `seed`.

    `code` is the user's function, if `model` names one. It is never read from the recipe's path, so that no
    caller runs it unawares.
    """
    files = weights or (None,) * len(recipe.backbones)
    made = [
        _layers(recipe.replace(model=name), classes, file, seed, code)
        for name, file in zip(recipe.backbones, files, strict=True)
    ]
    first, dense_layers, last = made[0]
    backbone = JoinedBackbones([part for part, *_ in made]) if made[1:] else first
    torch.manual_seed(seed)
    if backbone.is_timm:
        head = _head(recipe, backbone.shape, dense_layers, classes)
    else:
        head = nn.Sequential(nn.Dropout(recipe.dropout), last) if last else nn.Sequential(nn.Identity())
    if weights and recipe.head in ("original", "multiscale"):
        # A random classifier's first gradients would scramble the pretrained features.
        for parameter in head[-1].parameters():
            nn.init.zeros_(parameter)
    frozen: list[nn.Module] = [backbone.requires_grad_(False)] if recipe.freeze else []
    if (trained := recipe.in_effect().get("trained_stages", "all")) != "all":
        pretrained = safetensors.torch.load_file(weights[0]).keys() if code and weights else None
        frozen = freeze_early_stages(first.net, trained, pretrained)
    network = Classifier(backbone, head, frozen)
    return network.to(memory_format=torch.channels_last) if backbone.channels_last else network


def skip_early_stages(model: Classifier, job: Job) -> EarlyStages | None:
    """Have the job's model run its frozen stages apart, if it can.

    That saves a CPU a quarter of each step. A GPU's step is a graph, which would not gain.
    """
    if job.recipe.in_effect().get("trained_stages", "all") == "all":
        return None
    code = job.code.get("model")
    # The user's network may draw tensors from the seed that are never trained.
    early = _early_stages(_network_of(job.recipe), job.classes, job.weights, job.seed if code else 0, code)
    model.backbone.parts[0].start_after(early)
    return early


@lru_cache(maxsize=2)
def _early_stages(
    network: Recipe, classes: int, weights: Weights, seed: int, code: Code | None
) -> EarlyStages | None:
    with torch.random.fork_rng(devices=[]):
        model = build(Defaults().resolve(network, True, micro_batch=2), classes, weights, seed, code).train()
    assert network.image_size
    return split_off(model.backbone.parts[0], int(network.trained_stages), network.image_size)


def _network_of(recipe: Recipe) -> Recipe:
    """Without the settings of training, so that a worker's trials can share what it has made of the network."""
    kept = {*STRUCTURAL, "trained_stages", "drop_path", *(recipe.model_extra or ())}
    return Recipe(**recipe.model_dump(include=kept))


def _layers(
    recipe: ResolvedRecipe, classes: int, weights: str | None, seed: int, code: Code | None
) -> tuple[Backbone, nn.Module | None, nn.Module | None]:
    """One backbone, with the dense layers and the last layer that it brings to the head, if any."""
    if code and weights and recipe.freeze:
        backbone, dense_layers, last = _own_frozen(code, _network_of(recipe), classes, weights, 0)
        return backbone, copy.deepcopy(dense_layers), copy.deepcopy(last)
    if code:
        return _own(code, recipe, classes, weights, seed)
    arguments = (recipe.model, recipe.head, recipe.separable, recipe.image_size, weights, recipe.drop_path)
    if not weights:
        torch.manual_seed(seed)
        return *_backbone(*arguments), None
    backbone, dense_layers = _pretrained(*arguments)
    # A frozen backbone never changes, so the trials of one worker can all hold the same one.
    backbone = backbone if recipe.freeze else copy.deepcopy(backbone).requires_grad_()
    return backbone, copy.deepcopy(dense_layers), None


def _own(
    code: Code, recipe: Recipe, classes: int, weights: str | None, seed: int
) -> tuple[Backbone, nn.Module | None, nn.Module | None]:
    """As `_backbone`. A network that is not timm's also brings its last layer, if that is linear."""
    assert recipe.image_size
    net, channels_last = own_network.create(code, recipe, classes, seed)
    if weights:
        net.load_state_dict(safetensors.torch.load_file(weights), strict=False)
    if own_network.is_timm(net):
        options = recipe.head, recipe.separable, recipe.image_size, weights, channels_last
        return *_as_backbone(net, recipe.model, *options), None
    for name, usual in (("head", "original"), ("separable", False)):
        if getattr(recipe, name) != usual:
            problem = f"{name} cannot apply to {code.ref}, which does not return a timm model. Remove it."
            raise UnusableSetting(name, problem)
    last = own_network.split_off_classifier(net, recipe.image_size)
    return Backbone(net, recipe.head, recipe.image_size, channels_last, is_timm=False), None, last


def _backbone(
    model: str, head: str, separable: bool, size: int, weights: str | None, drop_path: float = 0
) -> tuple[Backbone, nn.Module | None]:
    """The backbone, and VGG's own dense layers where the head is to train them."""
    config = timm.get_pretrained_cfg(model)
    options: dict[str, Any] = {"img_size": size} if config and config.fixed_input_size else {}
    options |= {"drop_path_rate": drop_path} if drop_path else {}
    overlay = {"file": weights, "custom_load": weights.endswith(".npz")} if weights else None
    net = timm.create_model(
        model, pretrained=bool(weights), pretrained_cfg_overlay=overlay, num_classes=0, **options
    )
    return _as_backbone(net.requires_grad_(), model, head, separable, size, weights)


def _as_backbone(
    net: nn.Module,
    model: str,
    head: str,
    separable: bool,
    size: int,
    weights: str | None,
    channels_last: bool = True,
) -> tuple[Backbone, nn.Module | None]:
    if separable and weights:
        # Like the pretrained layers, the new ones are the same for every trial and worker.
        torch.manual_seed(0)
    if separable and not convert_inception(net):
        raise UnusableSetting(
            "separable", f"{model} has no Inception blocks to make separable. Set separable: false for it."
        )
    dense_layers = None
    if isinstance(net, timm.models.VGG):
        dense_layers = net.pre_logits if head == "original" else None
        net.pre_logits = nn.Identity()
    return Backbone(net, head, size, channels_last), dense_layers


_pretrained = lru_cache(maxsize=3)(_backbone)
_own_frozen = lru_cache(maxsize=2)(_own)


def unloaded(recipe: ResolvedRecipe) -> list[str]:
    """The tensors that the recipe's `weights` leave random. timm skips them in silence once the classes differ."""
    loads = []
    for seed in range(2):
        torch.manual_seed(seed)
        backbone, dense_layers = _backbone(
            recipe.model, recipe.head, False, recipe.image_size, recipe.weights
        )
        loads.append(backbone.net.state_dict() | (dense_layers.state_dict() if dense_layers else {}))
    return [name for name, tensor in loads[0].items() if not torch.equal(tensor, loads[1][name])]


def _head(
    recipe: ResolvedRecipe, shape: tuple[int, ...], dense_layers: nn.Module | None, classes: int
) -> nn.Sequential:
    width, rate = math.prod(shape), recipe.dropout
    layers: list[nn.Module] = []
    if recipe.head == "dense":
        layers = [
            nn.Flatten(),
            nn.Linear(width, 256),
            nn.ReLU(),
            nn.Dropout(rate),
            nn.Linear(256, 128),
            nn.ReLU(),
        ]
        width = 128
    elif recipe.head == "batchnorm":
        layers = [nn.ReLU(), nn.BatchNorm1d(width)]
    elif recipe.head == "multiscale":
        layers = [Standardize(width) if recipe.freeze else nn.BatchNorm1d(width, affine=False)]
    elif dense_layers:
        dense_layers.drop = nn.Dropout(rate)
        layers = [dense_layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        width = dense_layers.fc2.out_channels  # type: ignore[union-attr,assignment]
    return nn.Sequential(*layers, nn.Dropout(rate), nn.Linear(width, classes))


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())
