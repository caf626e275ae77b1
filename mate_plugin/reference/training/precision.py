"""Training in bfloat16 or float16."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@contextmanager
def mixed_precision(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    if dtype == torch.float32:
        yield
        return
    guard = _TinyMapsInFloat32() if device.type == "cpu" else nullcontext()
    # A weight that was cast and cached without gradients would get none later.
    with torch.autocast(device.type, dtype, cache_enabled=False), guard:
        yield


class _TinyMapsInFloat32(TorchFunctionMode):
    """On a CPU, torch 2.14 gives wrong bfloat16 gradients for the weights of a strided convolution
    whose input is about as small as its kernel.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function == torch.conv2d and _is_at_risk(*args, **kwargs):
            with torch.autocast("cpu", enabled=False):
                return function(
                    *(a.float() if isinstance(a, Tensor) else a for a in args), **kwargs
                )
        return function(*args, **kwargs)


def _is_at_risk(
    input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *rest: Any, **others: Any
) -> bool:
    stride = stride if isinstance(stride, int) else max(stride)
    is_tiny = min(input.shape[-2:]) < max(weight.shape[2:]) + stride
    return weight.requires_grad and stride > 1 and is_tiny
