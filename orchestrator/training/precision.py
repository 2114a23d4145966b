"""Mixed precision where the hardware has it, and full precision for the scores that are reported."""

from contextlib import AbstractContextManager

import torch


def half_type(device: torch.device, precision: str) -> torch.dtype | None:
    """The 16-bit type that `device` trains in under a recipe's `precision`, if any."""
    if precision == "full":
        return None
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Other processors emulate it, which is slower than full precision.
    native = torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.bfloat16 if native else None


def mixed(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def autocast_type(values: torch.Tensor) -> torch.dtype:
    """The type that a convolution would compute these in."""
    kind = values.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else values.dtype


def full(device: torch.device) -> AbstractContextManager[object]:
    """Turns TF32 off, so that the saved model gives the same answers on a CPU."""
    return torch.backends.cudnn.flags(enabled=device.type == "cuda", allow_tf32=False)
