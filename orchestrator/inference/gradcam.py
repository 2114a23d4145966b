"""Where in an image a network finds the evidence for its answer.

Each position of a feature map keeps its own gradient (the HiResCAM form). Under a head that pools this is
plain Grad-CAM, and under one that does not, such as `dense` or VGG's, it stays true to what the head reads.
The `multiscale` head reads several maps, and their evidence is added up.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from orchestrator.errors import UserError
from orchestrator.inference.saved import SavedModel
from orchestrator.training.augment import as_input
from orchestrator.training.network_stages import has_channels_last


class GradCam:
    def __init__(self, saved: SavedModel) -> None:
        """Refuses a network that has no map to show."""
        self._network = saved.network()
        backbone = self._network.backbone.parts[0]
        self._net = cast(Any, backbone.net)
        self._kept: list[Tensor] = []
        with torch.no_grad():
            is_map = (
                backbone.is_timm and backbone.feature_map(torch.zeros(1, 3, saved.size, saved.size)).ndim == 4
            )
        if backbone.multiscale:
            for part in self._network.backbone.parts:
                cast(Any, part).stages = partial(self._keep_stages, part.stages, has_channels_last(part.net))
        elif is_map:
            forward_features = self._net.forward_features
            self._net.forward_features = lambda *args, **kwargs: self._keep_map(
                forward_features(*args, **kwargs), has_channels_last(self._net)
            )
        elif not backbone.is_timm and (found := _last_map(self._net, backbone, saved.size)):
            layer, channels_last = found
            layer.register_forward_hook(lambda _, __, features: self._keep_map(features, channels_last))
        elif hasattr(self._net, "num_prefix_tokens") and hasattr(self._net, "blocks"):
            # After the last attention only the class token counts, so the patches are read just before it.
            self._net.blocks[-1].norm1.register_forward_hook(lambda _, __, tokens: self._keep(tokens))
        else:
            raise UserError(
                f"--explain cannot map {saved.recipe.model}'s features back to places in the photo. "
                "It works for convolutional networks, Swin and vit_*."
            )
        if self.heat(np.zeros((saved.size, saved.size, 3), np.uint8)).size == 1:
            raise UserError(
                f"At {saved.size} px, {saved.recipe.model} reduces a photo to a single position, so "
                "--explain has no places to tell apart. Train with a larger image_size."
            )

    @torch.enable_grad()
    def heat(self, pixels: np.ndarray) -> np.ndarray:
        """A coarse square map between 0 and 1, for the class that the network gives these pixels."""
        self._kept = []
        logits = self._network(as_input(torch.from_numpy(pixels[None])))[0]
        # What raises every class alike is no evidence for any of them.
        gradients = torch.autograd.grad(logits.max() - logits.mean(), self._kept)
        maps = [
            self._by_place(kept.detach()[0], its[0]) for kept, its in zip(self._kept, gradients, strict=True)
        ]
        # Finer maps are summed into the cells of the coarsest, so that each stage counts by its evidence.
        rows, columns = min(each.shape for each in maps)
        pooled = [adaptive_avg_pool2d(each[None] * each.numel(), (rows, columns))[0] for each in maps]
        heat = torch.stack(pooled).sum(0).relu()
        return (heat / heat.max().clamp(min=1e-20)).numpy()

    def _keep(self, features: Tensor) -> Tensor:
        self._kept.append(features.detach().requires_grad_())
        return self._kept[-1].clone()  # The next layer may work in place.

    def _keep_map(self, features: Tensor, channels_last: bool) -> Tensor:
        if channels_last:
            return self._keep(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self._keep(features)

    def _keep_stages(
        self, stages: Callable[[Tensor], tuple[Tensor, list[Tensor]]], channels_last: bool, images: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """A transformer's last features are its class token's, which has no place."""
        last, maps = stages(images)
        return self._keep_map(last, channels_last) if last.ndim == 4 else last, [self._keep(m) for m in maps]

    def _by_place(self, features: Tensor, gradient: Tensor) -> Tensor:
        if features.ndim == 3:
            return (features * gradient).sum(0)
        # Gradients are averaged here, or a few blank patches on which attention parks would take all the heat.
        first = self._net.num_prefix_tokens
        patches = features[first:] @ gradient[first:].mean(0)
        return patches.view(math.isqrt(len(patches)), -1)


@torch.no_grad()
def _last_map(net: nn.Module, backbone: nn.Module, size: int) -> tuple[nn.Module, bool] | None:
    """The last layer of a user's network that runs once and gives a map of features; and if its channels are last."""
    outputs: list[tuple[nn.Module, Any]] = []
    hooks = [
        layer.register_forward_hook(lambda layer, _, output: outputs.append((layer, output)))
        for layer in net.modules()
    ]
    backbone(torch.zeros(1, 3, size, size))
    for hook in hooks:
        hook.remove()
    calls = Counter(layer for layer, _ in outputs)
    for layer, output in reversed(outputs):
        # An attention block's gate has one place or one channel.
        is_map = isinstance(output, Tensor) and output.ndim == 4 and min(output.shape[1:]) > 1
        if calls[layer] == 1 and is_map and output.shape[2] in (output.shape[1], output.shape[3]):
            return layer, output.shape[2] != output.shape[3]
    return None
