"""Depthwise-separable Inception blocks."""

import re

from torch import nn

# timm's names for the blocks. InceptionResNetV2's C blocks (Block8) keep their factorised convolutions.
_INCEPTION_BLOCK = re.compile(r"Inception[A-E]|Reduction[AB]|Mixed_?\d[a-z]|Block(35|17)")


def convert_inception(network: nn.Module) -> int:
    """Convert every Inception block in place. Returns the number of convolutions replaced."""
    blocks = [module for module in network.modules() if _INCEPTION_BLOCK.fullmatch(type(module).__name__)]
    return sum(convert_block(block) for block in blocks)


def convert_block(block: nn.Module) -> int:
    spatial = [
        (name, module)
        for name, module in block.named_modules()
        if isinstance(module, nn.Conv2d) and module.groups == 1 and module.kernel_size != (1, 1)
    ]
    for name, convolution in spatial:
        block.set_submodule(name, _separated(convolution))
    return len(spatial)


def _separated(full: nn.Conv2d) -> nn.Sequential:
    """It starts at random. A rank-one fit of the pretrained kernel does no better: see benchmarks/separable.py."""
    inputs, outputs = full.in_channels, full.out_channels
    geometry = {name: getattr(full, name) for name in ("kernel_size", "stride", "padding", "dilation")}
    depthwise = nn.Conv2d(inputs, inputs, groups=inputs, bias=False, **geometry)
    pointwise = nn.Conv2d(inputs, outputs, 1, bias=full.bias is not None)
    return nn.Sequential(depthwise, pointwise)
