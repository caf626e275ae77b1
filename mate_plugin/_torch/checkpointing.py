"""Activation checkpointing around conditioned layers.

A reentrant activation checkpoint first runs its layers without gradients, and later runs a
backward pass of its own, which would free the generators' graph that other layers still need.
Such layers get detached copies, and an anchor node passes the copies' gradients on in one go.
The anchor is made before the backbone runs, so autograd, which takes the newest node first,
reaches it after every checkpoint.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .autograd import is_transformed
from .copies import CopiedTree
from .trees import map_tensors, tensors_in

Film = tuple[Tensor, Tensor]


class InputNeedsGradient(Exception):
    """A reentrant checkpoint drops out of the graph unless one of its inputs is in it."""


class Relay:
    """Hands one call's scales and shifts to its layers, and their gradients back."""

    def __init__(
        self, films: Sequence[Film], paths: list[str], backbone: nn.Module, images: Any
    ) -> None:
        self.films, self.paths, self.backbone, self.images = films, paths, backbone, images
        self.taken = [False] * len(films)
        self.learning = films[0][0].requires_grad and torch.is_grad_enabled()
        self.copies: dict[int, Film] = {}
        self.anchor: Any = None
        if self.learning and not is_transformed():
            self.anchor = _Anchor.apply(self.copies, paths, *(t for film in films for t in film))

    def take(self, position: int) -> Film:
        if self.learning and not torch.is_grad_enabled() and position not in self.copies:
            if self.anchor is None:
                raise RuntimeError(_no_gradient(self.paths[position]))
            if self._starts_outside_the_graph():
                raise InputNeedsGradient
            scale, shift = self.films[position]
            self.copies[position] = scale.detach().requires_grad_(), shift.detach().requires_grad_()
        if not self.taken[position]:  # the compiler allows no write while it recomputes
            self.taken[position] = True
        return self.copies.get(position, self.films[position])

    def _starts_outside_the_graph(self) -> bool:
        if not (isinstance(self.images, Tensor) and self.images.is_floating_point()):
            return False
        stem = next(self.backbone.parameters(), self.images)
        return not (self.images.requires_grad or stem.requires_grad)

    def anchored(self, output: Any) -> Any:
        """`output`, such that a backward pass from it reaches the anchor."""
        if not self.copies:
            return output
        if not tensors_in(output):
            raise RuntimeError(_no_gradient(self.paths[next(iter(self.copies))]))
        return map_tensors(lambda t: t + self.anchor if t.is_floating_point() else t, output)


def checkpoint_in_eval_mode(tree: CopiedTree) -> None:
    """transformers checkpoints its layers only in training mode, which a frozen model never has."""
    asked = [
        p for p, (m, _) in tree.copies.items() if vars(m).get("gradient_checkpointing") is True
    ]
    for path in asked if torch.is_grad_enabled() else ():
        layer = tree.copies[path][1]
        if path and not layer.training and not any(p.startswith(f"{path}.") for p in asked):
            vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: dict[int, Film], paths: list[str], *films: Tensor) -> Tensor:
        ctx.copies, ctx.paths = copies, paths
        return films[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * (2 * len(ctx.paths))
        for position, (scale, shift) in ctx.copies.items():
            if scale.grad is None:
                raise RuntimeError(_no_gradient(ctx.paths[position]))
            gradients[2 * position : 2 * position + 2] = scale.grad, shift.grad
            scale.grad = shift.grad = None
        return None, None, *gradients


def _no_gradient(path: str) -> str:
    return (
        f"The backbone ran {path!r} without gradients, so its FiLM cannot learn. If it is under "
        f"torch.no_grad(), wrap with exclude=[{path!r}]. If it is checkpointed, pass "
        "use_reentrant=False."
    )
