"""A network that a function of the user's returns: calling it, finding its classifier, and its pretrained part."""

import hashlib
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from orchestrator.cache import cached
from orchestrator.errors import UnusableSetting, UserError
from orchestrator.study.code import Code, explained
from orchestrator.study.recipe import Recipe

IMAGENET = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD, "input_size": (3, 224, 224)}


def is_timm(net: nn.Module) -> bool:
    """Whether this is one of timm's models without its classifier. Layers may have been added inside it."""
    whole = type(net).__module__.startswith("timm.") and getattr(net, "num_classes", None) == 0
    # A classifier that the function has put in by itself has no outputs here.
    return whole and all(nn.parameter.is_lazy(weight) or weight.numel() for weight in net.parameters())


def config(net: nn.Module) -> dict[str, Any]:
    """The image size, mean and deviation of the first timm model in the network, or else ImageNet's."""
    return IMAGENET | next(
        filter(None, (getattr(each, "pretrained_cfg", None) for each in net.modules())), {}
    )


def call(code: Code, recipe: Recipe, classes: int, pretrained: bool) -> nn.Module:
    offline = "If the weights cannot be fetched, connect once, or use init: scratch." if pretrained else ""
    with explained(f"{code.ref} raised", offline):
        net = code.function()(classes=classes, pretrained=pretrained, **recipe.arguments("model"))
    if not isinstance(net, nn.Module):
        raise UserError(f"{code.ref} returned {type(net).__name__}, not a torch.nn.Module.")
    return net


def create(
    code: Code, recipe: Recipe, classes: int, seed: int, pretrained: bool = False
) -> tuple[nn.Module, bool]:
    """The network in evaluation mode, and whether it can run with its channels last in memory, which is faster.

    A timm model is asked for with no classes, as it is by name, so that a seed gives it the same weights.
    """
    net = None
    with suppress(UserError), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        net = call(code, recipe, 0, pretrained)
    if net is None or not is_timm(net):
        torch.manual_seed(seed)
        net = call(code, recipe, classes, pretrained)
    images = _samples(recipe.image_size or config(net)["input_size"][-1])
    with explained(f"{code.ref} fails on images of {images.shape[-1]} px:"), torch.no_grad():
        logits = net.eval()(images)  # This also gives lazy layers their weights.
    if not is_timm(net) and (not isinstance(logits, Tensor) or logits.shape != (len(images), classes)):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(
            f"the network of {code.ref} returned {found} for {len(images)} images and {classes} classes. "
            "It must return a row of logits for each image, with one for each class."
        )
    try:
        with torch.no_grad():
            net.to(memory_format=torch.channels_last)(images.to(memory_format=torch.channels_last))
    except RuntimeError:  # As `x.view(len(x), -1)` raises.
        return net.to(memory_format=torch.contiguous_format), False
    return net, True


@torch.no_grad()
def split_off_classifier(net: nn.Module, size: int) -> nn.Linear | None:
    """Takes the last layer out of the network, if it is a plain Linear that alone makes the logits."""
    images, ran = _samples(size), []
    names = {layer: name for name, layer in net.named_modules() if type(layer) is nn.Linear}
    hooks = [layer.register_forward_hook(lambda layer, *_: ran.append(layer)) for layer in names]
    logits = net(images)
    for hook in hooks:
        hook.remove()
    if not ran or ran.count(last := ran[-1]) > 1:
        return None
    # Weights that start at zero would hide whatever follows the layer, so it is tried with others.
    stand_in = nn.Linear(last.in_features, logits.shape[1])
    with suppress(Exception):  # The network may need the layer for more than calling it.
        net.set_submodule(names[last], stand_in)
        expected = net(images)
        net.set_submodule(names[last], nn.Identity())
        if last.out_features == logits.shape[1] and torch.allclose(
            stand_in(net(images)), expected, atol=1e-6
        ):
            return last
    net.set_submodule(names[last], last)
    return None


def pretrained_file(code: Code, recipe: Recipe, classes: int) -> Path:
    """A file of the tensors that `pretrained=True` loads, named for its content. Workers so need no internet.

    They are those that no seed changes, and that differ from the untrained network's.
    """
    with torch.random.fork_rng(devices=[]):
        plain = create(code, recipe, classes, 0)[0]
        first, second = (create(code, recipe, classes, seed, pretrained=True)[0] for seed in (0, 1))
        images, state, other = _samples(recipe.image_size or 224), first.state_dict(), second.state_dict()
        loaded = {
            name: tensor.contiguous().clone()
            for name, untrained in plain.state_dict().items()
            if name in state
            and torch.equal(tensor := state[name], other[name])
            and not torch.equal(tensor, untrained)
        }
        if not loaded:
            raise UnusableSetting(
                "model", f"{code.ref} loads no weights when `pretrained` is true. Use init: scratch."
            )
        alike = False
        with suppress(RuntimeError), torch.no_grad():
            plain.load_state_dict(state, strict=False)
            alike = torch.allclose(plain(images), first(images), atol=1e-5)
        if not alike:
            raise UserError(
                f"{code.ref} builds another network when `pretrained` is true. Only the weights may differ."
            )
        if recipe.freeze and not is_timm(first):
            split_off_classifier(first, images.shape[-1])
    if recipe.freeze and (
        new := [name for name, t in first.state_dict().items() if not torch.equal(t, other[name])]
    ):
        problem = f"under freeze, layers of {code.ref} such as {new[0]} would keep their random weights."
        raise UnusableSetting("freeze", f"{problem} Remove it, and call requires_grad_(False) on the others.")
    content = safetensors.torch.save(loaded)
    name = f"{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
    return cached("weights", name, lambda path: path.write_bytes(content), len(content))


def _samples(size: int) -> Tensor:
    return torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
