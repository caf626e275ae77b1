"""Small computations that need their own precision, whatever the model around them uses."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .trees import map_tensors


def run_eagerly(function: Callable, *args: Any) -> Any:
    """`function(*args)`, never traced. A decorator would import the compiler with this package."""
    return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args)


def run_exactly(function: Callable, features: Tensor, *args: Any) -> Any:
    """`function(features, *args)`, never traced, outside autocast, and where float64 exists."""
    return run_eagerly(_run_exactly, function, features, *args)


def _run_exactly(function: Callable, features: Tensor, *args: Any) -> Any:
    device = features.device
    if not _has_float64(device):
        result = _run_exactly(function, *map_tensors(Tensor.cpu, (features, *args)))
        return map_tensors(lambda tensor: tensor.to(device), result)
    if not torch.is_autocast_enabled(device.type):
        return function(features, *args)
    with torch.autocast(device.type, enabled=False):
        return function(features, *args)


def _has_float64(device: torch.device) -> bool:
    """Apple's MPS has not."""
    try:
        return device.type == "cpu" or torch.empty(0, dtype=torch.float64, device=device).ndim == 1
    except (TypeError, RuntimeError):
        return False


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def fast_precision(images: Tensor, wanted: bool) -> torch.autocast:
    """bfloat16 for float32 `images` where the hardware has it. Otherwise no autocast at all."""
    enabled = wanted and images.dtype == torch.float32 and has_fast_bfloat16(images.device)
    return torch.autocast(images.device.type, torch.bfloat16 if enabled else None, enabled, False)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


class FullPrecision(nn.Module):
    """Stays in float32 in a half-precision model, where its small steps would round away.

    It also keeps its values through `to_empty`, since a plain checkpoint would not fill them in.
    """

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            new = fn(tensor)
            if new.dtype != at_least_float32(new.dtype):
                return tensor.to(new.device, torch.float32)
            return new if new is tensor or tensor.is_meta else new.copy_(tensor)

        was_blank = any(parameter.is_meta for parameter in self.parameters())
        super()._apply(convert, recurse)
        if was_blank and not next(self.parameters()).is_meta:
            self.reset_parameters()
        return self
