"""A recipe's network: a timm backbone and a head."""

import copy
import math
from functools import lru_cache
from typing import Any, Self, cast

import timm
import torch
from torch import Tensor, nn

from orchestrator.errors import UnusableSetting
from orchestrator.study.recipe import ResolvedRecipe
from orchestrator.training.separable import convert_inception

STAGES = 4


class Backbone(nn.Module):
    """From RGB images between 0 and 1 to what the head reads."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, head: str, size: int) -> None:
        super().__init__()
        self.net = net
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(net.pretrained_cfg[name]).view(1, -1, 1, 1))  # type: ignore[index]
        self.multiscale = head == "multiscale"
        if self.multiscale and not hasattr(net, "forward_intermediates"):
            raise UnusableSetting("head", "timm does not offer this network's stages. Choose another head.")
        self.eval()
        with torch.no_grad():
            blank = torch.zeros(1, 3, size, size)
            is_map = self.feature_map(blank).ndim == 4
            is_vgg = isinstance(net, timm.models.VGG)
            self.reads_map = is_map and (head != "original" or is_vgg)
            self.pools = head == "batchnorm"
            self.shape = tuple(self(blank).shape[1:])

    def feature_map(self, images: Tensor) -> Tensor:
        features = self.net.forward_features((images - self.mean) / self.std)  # type: ignore[operator]
        return features.permute(0, 3, 1, 2) if getattr(self.net, "output_fmt", None) == "NHWC" else features

    def forward(self, images: Tensor) -> Tensor:
        if self.multiscale:
            return self._pooled_stages((images - self.mean) / self.std)
        if not self.reads_map:
            return self.net((images - self.mean) / self.std)
        features = self.feature_map(images)
        return features.mean((2, 3)) if self.pools else features

    def stages(self, normalised: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The network's last features, and the maps of its last four stages, channels first."""
        net = cast(Any, self.net)
        if isinstance(net, timm.models.VisionTransformer):
            quarters = sorted(
                {math.ceil(len(net.blocks) * part / STAGES) - 1 for part in range(1, STAGES + 1)}
            )
            return cast(
                tuple[Tensor, list[Tensor]], net.forward_intermediates(normalised, quarters, norm=True)
            )
        last, maps = net.forward_intermediates(normalised)
        return last, maps[-STAGES:]

    def _pooled_stages(self, normalised: Tensor) -> Tensor:
        """Early stages see texture that the last has lost, and a maximum sees a lesion that a mean would dilute."""
        last, maps = self.stages(normalised)
        own = cast(Any, self.net).forward_head(last, pre_logits=True)
        pooled = [pool(each, (2, 3)) for each in maps for pool in (torch.mean, torch.amax)]
        return torch.cat([each.float() for each in (own, *pooled)], 1)


class Classifier(nn.Module):
    def __init__(self, backbone: Backbone, head: nn.Sequential, frozen: bool) -> None:
        super().__init__()
        self.backbone, self.head, self.frozen = backbone.requires_grad_(not frozen), head, frozen

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:
            self.backbone.eval()
        return self


def build(recipe: ResolvedRecipe, classes: int, weights: str | None = None, seed: int = 0) -> Classifier:
    """`weights` is the file of a pretrained timm model; without it, the network starts from `seed`."""
    arguments = (recipe.model, recipe.head, recipe.separable, recipe.image_size, weights)
    if weights:
        backbone, dense_layers = _pretrained(*arguments)
        # A frozen backbone never changes, so the trials of one worker can all hold the same one.
        backbone = backbone if recipe.freeze else copy.deepcopy(backbone)
        dense_layers = copy.deepcopy(dense_layers)
    else:
        torch.manual_seed(seed)
        backbone, dense_layers = _backbone(*arguments)
    torch.manual_seed(seed)
    head = _head(recipe, backbone.shape, dense_layers, classes)
    if weights and recipe.head in ("original", "multiscale"):
        # A random classifier's first gradients would scramble the pretrained features.
        for parameter in head[-1].parameters():
            nn.init.zeros_(parameter)
    return Classifier(backbone, head, recipe.freeze).to(memory_format=torch.channels_last)


def _backbone(
    model: str, head: str, separable: bool, size: int, weights: str | None
) -> tuple[Backbone, nn.Module | None]:
    """The backbone, and VGG's own dense layers where the head is to train them."""
    config = timm.get_pretrained_cfg(model)
    options = {"img_size": size} if config and config.fixed_input_size else {}
    overlay = {"file": weights, "custom_load": weights.endswith(".npz")} if weights else None
    net = timm.create_model(
        model, pretrained=bool(weights), pretrained_cfg_overlay=overlay, num_classes=0, **options
    )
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
    return Backbone(net, head, size), dense_layers


_pretrained = lru_cache(maxsize=2)(_backbone)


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
        layers = [nn.BatchNorm1d(width, affine=False)]
    elif dense_layers:
        dense_layers.drop = nn.Dropout(rate)
        layers = [dense_layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        width = dense_layers.fc2.out_channels  # type: ignore[union-attr,assignment]
    return nn.Sequential(*layers, nn.Dropout(rate), nn.Linear(width, classes))


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())
