"""The built-in preprocessings as tensor operations, which an ONNX graph can hold.

Each follows OpenCV's fixed-point arithmetic, since the network learnt from OpenCV's pixels. They take and give
N × 3 × H × W whole numbers from 0 to 255, held as floats.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.preprocess import BLUE, GREEN, RED, nrbvi_jet

_RAMP = np.arange(256, dtype=np.uint8)[None, :, None] * np.array([1, 0, 0], np.uint8)
_JET = torch.from_numpy(nrbvi_jet(_RAMP)[0]).float()


def in_graph(name: str, images: Tensor) -> Tensor:
    """RGB images between 0 and 1, after the preprocessing `name`. Unchanged if a graph cannot hold it."""
    return OPERATIONS[name]((images * 255).round()) / 255 if name in OPERATIONS else images


def _grayscale(levels: Tensor) -> Tensor:
    red, green, blue = levels.split(1, 1)
    return _shifted(9798 * red + 19235 * green + 3735 * blue, 15).expand_as(levels)


def _green_yellow(levels: Tensor) -> Tensor:
    red, green, blue = levels.split(1, 1)
    value = levels.amax(1, keepdim=True)
    spread = value - levels.amin(1, keepdim=True)
    saturation = _shifted(spread * (255 * 2**12 / value.clamp(min=1)).round(), 12)
    sixths = torch.where(value == green, blue - red + 2 * spread, red - green + 4 * spread)
    sixths = torch.where(value == red, green - blue, sixths)
    hue = _shifted(sixths * (30 * 2**12 / spread.clamp(min=1)).round(), 12)
    chosen = (hue >= 20) & (hue <= 85) & (saturation >= 40) & (value >= 40)
    # How far each channel lies below the brightest, for hues from red through green to cyan.
    fall = torch.cat([hue - 30, 30 - hue, 90 - hue], 1).clamp(0, 30)
    vivid = value * (30 * 255 - fall * (1.5 * saturation).round().clamp(max=255)) / (30 * 255)
    return torch.where(chosen, vivid.floor(), levels)  # OpenCV's own last digit depends on the processor.


def _index(channel: int, levels: Tensor) -> Tensor:
    excess = (levels[:, channel, None] - levels[:, BLUE, None]).clamp(min=0)
    largest = excess.amax((2, 3), keepdim=True).clamp(min=1)
    return (excess * (torch.full_like(largest, 255) / largest)).round().expand_as(levels)


def _jet(channel: int, levels: Tensor) -> Tensor:
    return torch.embedding(_JET, _index(channel, levels)[:, 0].long()).permute(0, 3, 1, 2)


def _shifted(values: Tensor, bits: int) -> Tensor:
    return (values / 2**bits + 0.5).floor()


OPERATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "grayscale": _grayscale,
    "green_yellow": _green_yellow,
    "nrbvi": partial(_index, RED),
    "ngbvi": partial(_index, GREEN),
    "nrbvi_jet": partial(_jet, RED),
    "ngbvi_jet": partial(_jet, GREEN),
}
"""`color` needs none, and `segmented` traces outlines, for which ONNX has no operator."""
