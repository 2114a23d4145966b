"""Merge each batch norm into the convolution before it, which spares a pass over every feature map."""

from collections import Counter
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

# Exact types, since subclasses such as weight-standardised convolutions compute something else.
CONVOLUTIONS = (nn.Conv2d, Conv2dSame)
NORMS = (nn.BatchNorm2d, BatchNormAct2d)


def fold_batch_norms(network: nn.Module, size: int) -> nn.Module:
    """Folds them in place, for a network in evaluation mode that takes images of `size` pixels."""
    names = {layer: name for name, layer in network.named_modules()}
    for conv, norm in _pairs(network, size):
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        network.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))
    return network


def _pairs(network: nn.Module, size: int) -> list[tuple[Any, Any]]:
    """Each convolution that only a batch norm reads, with that norm. Autograd's graph shows them in any network."""
    makers: dict[Any, nn.Module] = {}
    inputs: dict[nn.Module, Any] = {}
    calls: Counter[nn.Module] = Counter()

    def note(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] += 1
        if type(layer) in CONVOLUTIONS:
            makers[output.grad_fn] = layer
        else:
            inputs[layer] = arguments[0].grad_fn

    layers = [layer for layer in network.modules() if type(layer) in CONVOLUTIONS + NORMS]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    with torch.enable_grad():
        readers = _readers(network(torch.zeros(1, 3, size, size, requires_grad=True)))
    for hook in hooks:
        hook.remove()
    pairs = [(makers[node], norm) for norm, node in inputs.items() if node in makers and readers[node] == 1]
    return [(conv, norm) for conv, norm in pairs if calls[conv] == calls[norm] == 1]


def _readers(output: Tensor) -> Counter[Any]:
    readers: Counter[Any] = Counter()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        for node, _ in waiting.pop().next_functions:
            readers[node] += 1
            if node is not None and readers[node] == 1:
                waiting.append(node)
    return readers
