"""Asking autograd what kind of pass is running."""

from collections.abc import Callable

import torch


def is_transformed() -> bool:
    """Inside torch.func or the compiler, which cannot follow a hand-written backward pass."""
    return torch.compiler.is_compiling() or is_functional()


def is_functional() -> bool:
    return torch._C._are_functorch_transforms_active()


def fills_grads() -> bool:
    """Whether the running pass is a plain `backward()`, and not one for some inputs alone."""
    return torch.autograd._is_checkpoint_valid()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
