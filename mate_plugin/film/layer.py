"""What stands in for a norm layer during one conditioned call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .batch_norm import is_plain_batch_norm, task_batch_norm
from .site import Site
from .view import shallow_copy

_FORWARD_HOOKS = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_PRE_HOOKS = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
# With less than this much for each task, a loop over tasks costs more than it saves.
_ENTRIES_WORTH_A_CALL = 16_384


class ConditionedNorm(nn.Module):
    """A norm and then FiLM, with the mode, hooks and attributes of the norm that it replaces."""

    def __init__(
        self,
        site: Site,
        original: nn.Module,
        norm: nn.Module,
        film: Callable[[], tuple[Tensor, Tensor]],
        images: int,
        training: bool,
    ) -> None:
        super().__init__()
        norm = shallow_copy(norm)
        norm.__dict__["training"] = training
        for name in _PRE_HOOKS:
            norm.__dict__[name] = original.__dict__[name]
        for name in _FORWARD_HOOKS:  # here, so that they see FiLM's output
            norm.__dict__[name], self.__dict__[name] = {}, original.__dict__[name]
        self.__dict__.update(_site=site, _norm=norm, _film=film, _images=images, training=training)
        if isinstance(norm, nn.LayerNorm) and not torch.compiler.is_compiling():
            # Unless a child has a hook, nn.TransformerEncoderLayer reads the weights directly.
            self._forward_pre_hooks[0] = _do_nothing

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_norm"], name)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        site, norm = self._site, self._norm
        scale, shift = self._film()
        tasks = len(scale)
        if tasks > 1 and (site.row_order is None or x.shape[site.row_axis] % tasks):
            raise ValueError(
                f"The rows that reach {site.path!r} cannot be matched to images, so several tasks "
                "would be mixed up. Run one task at a time, or wrap with "
                f"exclude=[{site.path!r}]."
            )
        if tasks == 1 and site.foldable:
            return site.run_folded(norm, scale[0], shift[0], x, *args, **kwargs)
        if site.foldable and self._worth_looping(x, tasks):
            if is_plain_batch_norm(norm):
                folded = site.fold(norm, scale, shift)
                return task_batch_norm(norm, x, folded["weight"], folded["bias"])
            if scale.requires_grad and not (args or kwargs) and _treats_rows_alone(norm):
                each = zip(scale, shift, x.chunk(tasks), strict=True)
                return torch.cat([site.run_folded(norm, *task) for task in each])
        return site.run_in_turn(norm, scale, shift, self._images, x, *args, **kwargs)

    def _worth_looping(self, x: Tensor, tasks: int) -> bool:
        """A GPU pays for each call, and the compiler fuses FiLM into the norm by itself."""
        in_chunks = self._site.row_axis == 0 and self._site.row_order == "together"
        eager = x.is_cpu and not torch.compiler.is_compiling()
        return in_chunks and eager and x.numel() >= tasks * _ENTRIES_WORTH_A_CALL


def _treats_rows_alone(norm: nn.Module) -> bool:
    if isinstance(norm, _BatchNorm):
        return not norm.training and norm.running_mean is not None
    return isinstance(norm, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)


def _do_nothing(module: nn.Module, args: Any) -> None:
    return None
