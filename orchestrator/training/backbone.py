"""From images to what a head reads: one network's features, or those of several side by side."""

import math
from collections.abc import Sequence
from typing import Any, cast

import timm
import torch
from torch import Tensor, nn

from orchestrator.errors import UnusableSetting
from orchestrator.study.recipe import TEXTURE_CHANNELS
from orchestrator.training import own_network, precision
from orchestrator.training.early_stages import EarlyStages
from orchestrator.training.network_stages import STAGES, has_channels_last

ROOT_ITERATIONS = 5


class Backbone(nn.Module):
    """From RGB images between 0 and 1 to what the head reads."""

    mean: Tensor
    std: Tensor
    early: EarlyStages | None = None

    def __init__(
        self, net: nn.Module, head: str, size: int, channels_last: bool = True, is_timm: bool = True
    ) -> None:
        super().__init__()
        self.net, self.channels_last, self.is_timm = net, channels_last, is_timm
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(own_network.config(net)[name]).view(1, -1, 1, 1))
        self.multiscale = head == "multiscale"
        if self.multiscale and not hasattr(net, "forward_intermediates"):
            raise UnusableSetting("head", "timm does not offer this network's stages. Choose another head.")
        self.eval()
        with torch.no_grad():
            blank = torch.zeros(1, 3, size, size)
            is_map = is_timm and self.feature_map(blank).ndim == 4
            is_vgg = isinstance(net, timm.models.VGG)
            self.reads_map = is_map and (head != "original" or is_vgg)
            self.pools = head == "batchnorm"
            self.shape = tuple(self(blank).shape[1:])

    @property
    def parts(self) -> list["Backbone"]:
        return [self]

    @property
    def reading(self) -> object:
        """What is read from the network. With the weights, it identifies stored features."""
        return "multiscale" if self.multiscale else (self.reads_map, self.pools and self.reads_map)

    def start_after(self, early: EarlyStages | None) -> None:
        """Leave the frozen stages to `early`, which is no part of the state. Its output may stand in for images."""
        vars(self)["early"] = early

    def feature_map(self, images: Tensor) -> Tensor:
        features = self.net.forward_features((images - self.mean) / self.std)  # type: ignore[operator]
        return features.permute(0, 3, 1, 2) if has_channels_last(self.net) else features

    def forward(self, images: Tensor) -> Tensor:
        return self.early.then(self.net, self._whole, images) if self.early else self._whole(images)

    def _whole(self, images: Tensor) -> Tensor:
        images = images if self.channels_last else images.contiguous()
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
        # The last map has too few places for a covariance, and a transformer's channels are no texture filters.
        textures = [texture(each) for each in maps[:-1] if last.ndim == 4]
        return torch.cat([each.float() for each in (own, *textures, *pooled)], 1)


class JoinedBackbones(nn.Module):
    """Frozen backbones under one multiscale head. Unlike networks err on unlike images, so together they err less."""

    multiscale = is_timm = channels_last = True

    def __init__(self, parts: Sequence[Backbone]) -> None:
        super().__init__()
        self.members, self.shape = nn.ModuleList(parts), (sum(part.shape[0] for part in parts),)

    @property
    def parts(self) -> list[Backbone]:
        return cast(list[Backbone], list(self.members))

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([part(images) for part in self.parts], 1)


type AnyBackbone = Backbone | JoinedBackbones


def texture(maps: Tensor) -> Tensor:
    """Which channels fire together: the upper half of the square root of their covariance over the image.

    The root keeps the few strongest patterns from drowning the others. Newton-Schulz iteration finds it by
    products alone, which ONNX has and which have gradients.
    """
    with precision.mixed(maps.device, None):
        places = maps[:, :TEXTURE_CHANNELS].flatten(2).float()
        places = places - places.mean(2, keepdim=True)
        covariance, channels = places @ places.mT / places.shape[2], places.shape[1]
        trace = places.square().mean(2).sum(1)[:, None, None] + 1e-12
        identity = torch.eye(channels, device=maps.device)
        root, inverse = covariance / trace, identity
        for _ in range(ROOT_ITERATIONS):
            step = (3 * identity - inverse @ root) / 2
            root, inverse = root @ step, step @ inverse
        root = root * trace.sqrt()
        return torch.cat([root[:, row, row:] for row in range(channels)], 1)
