"""The same gradients by faster routes, for the layers on which torch's CPU kernels lose most of their time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from orchestrator.training.precision import autocast_type

# oneDNN has a fast kernel for the gradient of depthwise weights only up to this width.
WIDEST = 3


class CpuKernels(TorchFunctionMode):
    """Gives the forward passes under it the faster backward passes. The network itself is not changed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not any(isinstance(each, Tensor) and each.requires_grad for each in args[:2]):
            return func(*args, **kwargs)
        if func is torch.conv2d and not kwargs and _is_plain_depthwise(*args):
            images, weight, bias, stride, padding = args[:5]
            dtype = autocast_type(images)
            output = _Depthwise.apply(images.to(dtype), weight.to(dtype), stride, padding)
            return output if bias is None else output + bias.to(dtype).view(-1, 1, 1)
        if func is functional.hardtanh and kwargs.get("inplace"):
            return _Clamp.apply(args[0], kwargs["min_val"], kwargs["max_val"])
        # In place, it would first copy its input for the gradient. Its callers all use what it returns.
        if func is functional.silu:
            return func(args[0])
        if func is Tensor.mean and args[1:] == ((2, 3),) and kwargs == {"keepdim": True}:
            return _Squeeze.apply(args[0])
        return func(*args, **kwargs)


def _is_plain_depthwise(images: Tensor, weight: Tensor, *rest: Any) -> bool:
    if len(rest) < 5:
        return False
    _, stride, padding, dilation, groups = rest
    explicit = isinstance(stride, tuple) and isinstance(padding, tuple) and dilation == (1, 1)
    return (
        explicit
        and images.ndim == 4
        and 1 < groups == images.shape[1] == weight.shape[0]
        and weight.shape[2] == weight.shape[3] >= WIDEST
        and max(padding) <= weight.shape[3] // 2
        and weight.shape[3] - WIDEST - padding[1] < images.shape[3]
    )


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
        ctx.save_for_backward(images, weight)
        ctx.geometry = stride, padding
        return torch.conv2d(images, weight, None, stride, padding, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        arguments = (gradient, *ctx.saved_tensors, *ctx.geometry)
        return (
            _images_gradient(*arguments) if ctx.needs_input_grad[0] else None,
            _weight_gradient(*arguments),
            None,
            None,
        )


def _images_gradient(gradient: Tensor, images: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
    if gradient.dtype is torch.float32 or stride == (1, 1):
        return _gradients(gradient, images, weight, stride, padding, wanted=0)
    # With a stride, bfloat16 has only a kernel that is twenty times slower. Zeros between the values need none.
    size = [side + 2 * pad - weight.shape[3] + 1 for side, pad in zip(images.shape[2:], padding, strict=True)]
    spread = gradient.new_zeros(len(images), *size, len(weight)).permute(0, 3, 1, 2)
    spread[:, :, :: stride[0], :: stride[1]] = gradient
    return _gradients(spread, images, weight, (1, 1), padding, wanted=0)


def _weight_gradient(gradient: Tensor, images: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
    """The weight's gradient. A wide kernel is taken in strips, each against the images shifted to match."""
    width, (above, beside) = weight.shape[3], padding
    # The fast kernel also needs maps that are larger than the weights, which spelt-out padding makes them.
    if width == WIDEST < min(images.shape[2:]):
        return _gradients(gradient, images, weight, stride, padding, wanted=1)
    whole, strip = torch.empty_like(weight), weight[..., :WIDEST].contiguous()
    for start in (*range(0, width - WIDEST, WIDEST), width - WIDEST):
        shifted = functional.pad(images, (beside - start, beside - (width - WIDEST - start), above, above))
        whole[..., start : start + WIDEST] = _gradients(gradient, shifted, strip, stride, (0, 0), wanted=1)
    return whole


def _gradients(
    gradient: Tensor, images: Tensor, weight: Tensor, stride: Any, padding: Any, wanted: int
) -> Tensor:
    mask = [index == wanted for index in range(3)]
    return torch.ops.aten.convolution_backward(
        gradient, images, weight, None, stride, padding, (1, 1), False, (0, 0), len(weight), mask
    )[wanted]


class _Clamp(torch.autograd.Function):
    """ReLU6 in place. Torch keeps a copy of the input, although the output shows just as well what was clamped."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, low: float, high: float) -> Tensor:
        ctx.mark_dirty(values)
        ctx.save_for_backward(values.clamp_(low, high))
        ctx.bounds = low, high
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return torch.ops.aten.hardtanh_backward(gradient, *ctx.saved_tensors, *ctx.bounds), None, None


class _Squeeze(torch.autograd.Function):
    """Squeeze-and-excitation's mean. Torch spells out its gradient, channels first, and then adds it crosswise."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> Tensor:
        ctx.shape = maps.shape
        return maps.mean((2, 3), keepdim=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient / ctx.shape[2:].numel()).expand(ctx.shape)
