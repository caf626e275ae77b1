"""What stands in for a norm layer during one conditioned call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..dual import HOOKS
from .batch_norm import is_plain_batch_norm, task_batch_norm
from .site import Site
from .view import shallow_copy

_CALLBACKS = ("_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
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
        for name in [*HOOKS, "_is_full_backward_hook"]:
            hooks = original.__dict__[name]
            if name.startswith("_forward_pre"):  # which may set the weight, as pruning does
                norm.__dict__[name] = hooks
                continue
            if name in _CALLBACKS:  # on this module, so that they see FiLM's output
                hooks = {key: partial(_call_as, original, hook) for key, hook in hooks.items()}
                norm.__dict__[name] = {}
            self.__dict__[name] = hooks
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


def _call_as(original: nn.Module, hook: Callable, _: nn.Module, *args: Any) -> Any:
    return hook(original, *args)


def _do_nothing(module: nn.Module, args: Any) -> None:
    return None
