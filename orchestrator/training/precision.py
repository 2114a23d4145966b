"""Mixed precision for training on a GPU, and full precision for the scores that are reported."""

from contextlib import AbstractContextManager

import torch


def half_type(device: torch.device) -> torch.dtype | None:
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def mixed(device: torch.device) -> AbstractContextManager[object]:
    dtype = half_type(device)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def full(device: torch.device) -> AbstractContextManager[object]:
    """No TF32 either, so that the saved model gives the same answers on a CPU."""
    return torch.backends.cudnn.flags(enabled=device.type == "cuda", allow_tf32=False)
