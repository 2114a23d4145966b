"""Where in an image a network finds the evidence for its answer.

Each position of a feature map keeps its own gradient (the HiResCAM form). Under a head that pools this is
plain Grad-CAM, and under one that does not, such as `dense` or VGG's, it stays true to what the head reads.
"""

import math
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import UserError
from orchestrator.inference.saved import SavedModel
from orchestrator.training.augment import as_input


class GradCam:
    def __init__(self, saved: SavedModel) -> None:
        """Refuses a network that has no map to show."""
        self._network = saved.network()
        self._net = cast(Any, self._network.backbone.net)
        self._features = torch.empty(0)
        with torch.no_grad():
            is_map = self._network.backbone.feature_map(torch.zeros(1, 3, saved.size, saved.size)).ndim == 4
        if is_map:
            forward_features = self._net.forward_features
            self._net.forward_features = lambda *args, **kwargs: self._keep(forward_features(*args, **kwargs))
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
        logits = self._network(as_input(torch.from_numpy(pixels[None])))[0]
        # What raises every class alike is no evidence for any of them.
        (gradient,) = torch.autograd.grad(logits.max() - logits.mean(), self._features)
        heat = self._by_place(self._features.detach()[0], gradient[0]).relu()
        return (heat / heat.max().clamp(min=1e-20)).numpy()

    def _keep(self, features: Tensor) -> Tensor:
        self._features = features.detach().requires_grad_()
        return self._features.clone()  # The next layer may work in place.

    def _by_place(self, features: Tensor, gradient: Tensor) -> Tensor:
        if features.ndim == 3:
            return (features * gradient).sum(-1 if getattr(self._net, "output_fmt", None) == "NHWC" else 0)
        # Gradients are averaged here, or a few blank patches on which attention parks would take all the heat.
        first = self._net.num_prefix_tokens
        patches = features[first:] @ gradient[first:].mean(0)
        return patches.view(math.isqrt(len(patches)), -1)
