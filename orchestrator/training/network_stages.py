"""A network's stages, as timm lists them, and the freezing of the early ones."""

from collections.abc import Container

from torch import nn

STAGES = 4
"""A convolutional network has this many or more, one for each size of map. A transformer's are its quarters."""


def stages_of(net: nn.Module) -> list[nn.Module]:
    """The last layer of each stage, in the first timm model that `net` is or holds."""
    for model in net.modules():
        if listed := getattr(model, "feature_info", None):
            layers = dict(model.named_modules())
            stages = [stage for stage in listed if stage["module"] in layers]
            if len({stage["reduction"] for stage in stages}) == 1:  # A transformer lists each of its blocks.
                stages = stages[:: -max(len(stages) // STAGES, 1)][::-1]
            return [layers[stage["module"]] for stage in stages]
    return []


def has_channels_last(net: nn.Module) -> bool:
    """Whether a timm model gives its maps with the channels last, as Swin does."""
    return getattr(net, "output_fmt", None) == "NHWC"


def freeze_early_stages(net: nn.Module, trained: int, pretrained: Container[str] | None) -> list[nn.Module]:
    """Freezes the pretrained layers that come before the last `trained` stages, and returns those with statistics.

    `pretrained` names tensors, unless all are. Early stages work on the largest maps, so they cost a CPU the most
    time, and their edges and textures suit leaves as they are.
    """
    if len(stages := stages_of(net)) < STAGES:
        return []
    *_, last = stages[-trained - 1].modules()
    frozen: list[nn.Module] = []
    for path, layer in net.named_modules():
        own = dict(layer.named_parameters(path, recurse=False))
        loaded = [weight for name, weight in own.items() if pretrained is None or name in pretrained]
        for weight in loaded:
            weight.requires_grad_(False)
        if loaded and isinstance(layer, nn.modules.batchnorm._BatchNorm):
            frozen.append(layer)
        if layer is last:
            break
    return frozen
