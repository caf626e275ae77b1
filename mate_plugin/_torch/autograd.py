"""Asking autograd what kind of pass is running."""

from collections.abc import Callable

import torch


def is_transformed() -> bool:
    """Inside torch.func or the compiler, which cannot follow a hand-written backward pass."""
    return torch.compiler.is_compiling() or is_functional()


def is_functional() -> bool:
    return torch._C._are_functorch_transforms_active()


def after_training_pass(callback: Callable[[], None]) -> None:
    """Run `callback` when this `backward()` ends. `autograd.grad` trains nothing, and skips it."""
    if torch.autograd._is_checkpoint_valid():
        torch.autograd.Variable._execution_engine.queue_callback(callback)
