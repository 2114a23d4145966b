"""A fine-tuned network's frozen stages, run apart from the rest.

They never change, so their batch norms can be folded, and their output for an image can be stored.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from orchestrator.training.folding import fold_batch_norms
from orchestrator.training.network_stages import stages_of

if TYPE_CHECKING:
    from orchestrator.training.backbone import Backbone


class _Reached(Exception):
    """Ends a forward pass, and holds what the last frozen stage made."""


def _stop(_stage: nn.Module, _inputs: Any, output: Tensor) -> None:
    raise _Reached(output)


class EarlyStages(nn.Module):
    """From images to the output of all but the last `trained` stages."""

    def __init__(self, backbone: "Backbone", trained: int, size: int) -> None:
        """Takes `backbone` over."""
        super().__init__()
        self.backbone, self.size, self.reading = backbone, size, f"all but {trained} stages"
        stage = stages_of(backbone.net)[-trained - 1]
        self.last = next(name for name, layer in backbone.net.named_modules() if layer is stage)
        fold_batch_norms(backbone.eval(), size)
        backbone.net.get_submodule(self.last).register_forward_hook(_stop)
        self.shape = tuple(self(torch.zeros(1, 3, size, size)).shape[1:])

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def forward(self, images: Tensor) -> Tensor:
        return _until_stopped(self.backbone, images)

    def then(self, net: nn.Module, whole: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """`whole(images)` without the work of `net`'s early stages. `inputs` are images, or this module's output.

        The network is entered halfway without knowing its layout: it is given no images, and a hook puts the output in.
        """
        output = inputs if inputs.shape[1:] == self.shape else self(inputs)
        output = output.contiguous(memory_format=torch.channels_last) if output.ndim == 4 else output
        with net.get_submodule(self.last).register_forward_hook(lambda *_: output, prepend=True):
            return whole(torch.zeros(0, 3, self.size, self.size))


def split_off(backbone: "Backbone", trained: int, size: int) -> EarlyStages | None:
    """The early stages of a backbone that is ready to train, if running them apart changes nothing.

    It would where one of their layers learns or draws at random, or where a path leads around the last of them.
    """
    # A network can refuse an empty batch in any way, as transformers do. It is then run whole.
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), suppress(Exception):
        images, early = torch.rand(2, 3, size, size), EarlyStages(copy.deepcopy(backbone), trained, size)
        before = torch.get_rng_state()
        with backbone.net.get_submodule(early.last).register_forward_hook(_stop):
            in_training = _until_stopped(backbone, images)
        if in_training.requires_grad or not torch.equal(before, torch.get_rng_state()):
            return None
        with torch.no_grad():
            apart = early.then(backbone.net, backbone.eval(), images)
            if _close(early(images), in_training) and _close(apart, backbone(images)):
                return early
    return None


def _until_stopped(backbone: nn.Module, images: Tensor) -> Tensor:
    try:
        backbone(images)
    except _Reached as reached:
        return reached.args[0]
    raise RuntimeError("the network does not run its own stages")


def _close(found: Tensor, wanted: Tensor) -> bool:
    return found.shape == wanted.shape and bool((found - wanted).norm() <= 1e-3 * wanted.norm())
