"""Running the small, data-dependent computations outside autocast and the compiler."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def run_eagerly(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, never traced. A decorator would import the compiler with this package."""
    return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args)


def run_exactly(function: Callable[..., Result], features: torch.Tensor, *args: Any) -> Result:
    """`function(features, *args)`, never traced, and in the precision that it asks for."""
    if not torch.is_autocast_enabled(features.device.type):
        return run_eagerly(function, features, *args)
    with torch.autocast(features.device.type, enabled=False):
        return run_eagerly(function, features, *args)
