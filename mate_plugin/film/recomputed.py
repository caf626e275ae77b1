"""A norm and then FiLM for all tasks at once, in a few operations however many tasks there are.

FiLM's gradient needs the norm's output. That is computed again in the backward pass, so only the
norm's input is stored, as without FiLM.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._torch.copies import BatchNorm, copy_of
from .site import Site
from .values import LayerValues


def film_on_chunks(site: Site, film: LayerValues, norm: nn.Module, x: Tensor) -> Tensor:
    """`norm(x)`, with task t's FiLM on the t-th chunk of its rows."""
    return _FiLM.apply(norm.forward(x), *film, x, norm, site)


class _FiLM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, scale: Tensor, shift: Tensor, *source: Any) -> Tensor:
        x, norm, site = source
        ctx.site, ctx.norm, kind = site, _without_side_effects(norm), x.device.type
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.save_for_backward(x, scale)
        ctx.mark_dirty(y)
        LayerValues(scale, shift).apply(y, site, len(scale), in_place=True)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale = ctx.saved_tensors
        chunks, for_scale, for_shift = gradient.unflatten(0, (len(scale), -1)), None, None
        channels = ctx.site.channel_axis % gradient.ndim + 1
        others = [axis for axis in range(1, chunks.ndim) if axis != channels]
        if ctx.needs_input_grad[1]:
            with torch.autocast(*ctx.autocast):
                y = ctx.norm.forward(x)
            for_scale = (y * gradient).reshape_as(chunks).sum(others, dtype=scale.dtype)
            del y
        if ctx.needs_input_grad[2] and ctx.site.has_shift:
            for_shift = chunks.sum(others, dtype=scale.dtype)
        # The scale is rounded no more than the gradient itself.
        shape = [1 if axis in others else size for axis, size in enumerate(chunks.shape)]
        for_y = (chunks * scale.to(gradient.dtype).view(shape)).flatten(0, 1)
        return for_y, for_scale, for_shift, None, None, None


def _without_side_effects(norm: nn.Module) -> nn.Module:
    """A copy with today's mode and tensors, which leaves running statistics alone."""
    tensors = (*norm.named_parameters(recurse=False), *norm.named_buffers(recurse=False))
    own = {name: getattr(norm, name) for name, _ in tensors}
    if isinstance(norm, BatchNorm) and norm.training:
        own["track_running_stats"] = False
    return copy_of(norm, **own)
