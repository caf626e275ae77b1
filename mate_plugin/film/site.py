"""One place where FiLM goes, and the two equal ways to apply it there."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .view import shallow_copy


@dataclass(frozen=True)
class Site:
    paths: tuple[str, ...]  # every name the norm is registered under
    channels: int
    channel_axis: int
    has_shift: bool = True  # a norm with no bias, such as RMSNorm, gets the scale alone
    foldable: bool = True  # does changing its weight and bias equal FiLM?
    row_axis: int = 0
    # Whether an image's rows lie together (batch × tokens) or interleaved (tokens × batch).
    row_order: Literal["together", "interleaved"] | None = "together"

    @property
    def path(self) -> str:
        return self.paths[0]

    def modulate(self, x: Tensor, scale: Tensor, shift: Tensor, images: int) -> Tensor:
        """FiLM: x·scale + shift, for (T, C) scales over T equal chunks of so many `images`."""
        tasks, axis, shape = len(scale), self.row_axis, [1] * x.ndim
        shape[self.channel_axis] = self.channels
        if tasks > 1:
            if self.channel_axis % x.ndim < axis:
                scale, shift = scale.T, shift.T
            together = self.row_order == "together"
            x = x.unflatten(axis, (1, tasks, -1) if together else (-1, tasks, images // tasks))
            shape[axis : axis + 1] = (1, tasks, 1)
        scale, shift = (part.to(x.dtype).reshape(shape) for part in (scale, shift))
        x = torch.addcmul(shift, x, scale) if self.has_shift else x * scale
        return x.flatten(axis, axis + 2) if tasks > 1 else x

    def fold(self, norm: Any, scale: Tensor, shift: Tensor) -> dict[str, Tensor]:
        """The weight and bias that make `norm` apply FiLM itself."""
        weight, bias = getattr(norm, "weight", None), getattr(norm, "bias", None)
        if weight is None:
            weight = scale.new_ones(getattr(norm, "normalized_shape", self.channels))
        if weight.ndim > 1:
            shape = weight.shape if weight.numel() == self.channels else None
            shape = shape or (-1, *[1] * (-1 - self.channel_axis))
            scale, shift = scale.view(shape), shift.view(shape)
        folded = {"weight": (weight * scale).to(weight.dtype)}
        if self.has_shift:
            bias = torch.zeros_like(weight) if bias is None else bias
            folded["bias"] = torch.addcmul(shift, bias, scale).to(weight.dtype)
        return folded

    def run_folded(
        self, norm: nn.Module, scale: Tensor, shift: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Norm and FiLM for one task's (C,) scales, at the cost of the norm alone."""
        norm = shallow_copy(norm)
        norm.__dict__.update(self.fold(norm, scale, shift))
        return norm(*args, **kwargs)

    def run_in_turn(
        self, norm: nn.Module, scale: Tensor, shift: Tensor, images: int, *args: Any, **kwargs: Any
    ) -> Tensor:
        """The norm, then FiLM. In a norm fused with its activation, FiLM goes between them."""
        drop = norm._modules.get("drop")
        if drop is None or not hasattr(norm, "act"):
            return self.modulate(norm(*args, **kwargs), scale, shift, images)
        norm = shallow_copy(norm)
        norm.__dict__["drop"] = lambda x: drop(self.modulate(x, scale, shift, images))
        return norm(*args, **kwargs)
