"""Running the small, data-dependent computations outside autocast and the compiler."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def run_exactly(function: Callable[..., Result], features: torch.Tensor, *args: Any) -> Result:
    """`function(features, *args)` in the precision that it asks for, and never traced."""
    if torch.compiler.is_compiling():
        # Not a decorator, which would import the compiler with this package.
        return torch.compiler.disable(run_exactly)(function, features, *args)
    if not torch.is_autocast_enabled(features.device.type):
        return function(features, *args)
    with torch.autocast(features.device.type, enabled=False):
        return function(features, *args)
