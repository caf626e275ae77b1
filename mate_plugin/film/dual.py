"""Dual batch normalisation (Xie et al., CVPR 2020), as MATE uses it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._torch.copies import BatchNorm
from .._torch.overlay import share_tensors
from .difference import Difference


class DualBatchNorm(nn.Module):
    """Two norms, so that FiLM's shifted activations do not spoil the unconditioned statistics.

    `first` is the norm that you pass, and its keys and attributes are unchanged. `second` is the
    first plus a `difference`: learned offsets to its weight and bias, and statistics of its own
    once it has run in training mode. So it follows whatever you load into the first or set on it.

    Args:
        norm: A BatchNorm layer.
        fresh: Start the second as a new BatchNorm would, and independent of the first.

    Raises:
        TypeError: `norm` is not a BatchNorm.
        ValueError: `norm` is lazy and has not run yet.

    Examples:
        >>> import torch
        >>> dual = DualBatchNorm(nn.BatchNorm2d(8))
        >>> _ = dual(torch.randn(4, 8, 5, 5), conditioned=True)
        >>> int(dual.first.num_batches_tracked), int(dual.second.num_batches_tracked)
        (0, 1)
    """

    def __init__(self, norm: nn.Module, *, fresh: bool = False, path: str = "the norm") -> None:
        super().__init__()
        if not isinstance(norm, BatchNorm):
            raise TypeError(f"DualBatchNorm needs a BatchNorm layer, got {type(norm).__name__}.")
        if any(map(nn.parameter.is_lazy, (*norm.parameters(), *norm.buffers()))):
            raise ValueError(
                "The norm is lazy and has no size yet. Run one batch through it first."
            )
        self.difference = Difference(norm, fresh, path)
        self.train(norm.training).add_module("first", norm)
        self.register_state_dict_post_hook(_without_the_firsts_name)
        self.register_load_state_dict_pre_hook(_before_loading)

    @classmethod
    def beside(cls, backbone: nn.Module, path: str, fresh: bool) -> "DualBatchNorm":
        """A dual norm whose first stays where it is: `backbone` saves, moves and converts it."""
        dual = cls(backbone.get_submodule(path), fresh=fresh, path=path)
        del dual.first
        share_tensors(dual, nn.Module())
        vars(dual)["_find_first"] = partial(nn.Module.get_submodule, backbone, path)
        return dual

    @property
    def second(self) -> nn.Module:
        """The norm of conditioned calls, as it is now."""
        return self.difference.added_to(self.first)

    def forward(
        self,
        x: Tensor,
        *args: Any,
        conditioned: bool = False,
        first: nn.Module | None = None,
        film: Callable[..., Tensor] | None = None,
        differs: Tensor | bool = True,
        **kwargs: Any,
    ) -> Tensor:
        """Normalise with the first norm, or with the second if `conditioned`.

        `FiLMInjector` passes the rest: the `first` of the backbone that it is running, a function
        `film(norm, x)` that runs a norm, and whether its pass yet `differs` from the plain one.
        """
        first = self.first if first is None else first
        if not conditioned:
            return first(x, *args, **kwargs)
        second = self.difference.added_to(first)
        output = (partial(film, second) if film else second.forward)(x, *args, **kwargs)
        self.difference.keep_statistics(second, differs)
        return output

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        if name == "first" and module is not None:  # SyncBatchNorm conversion replaces it too
            share_tensors(self, module)

    def named_modules(self, memo: Any = None, prefix: str = "", *args: Any, **kwargs: Any) -> Any:
        """The first goes by this module's name, as its keys do."""
        hidden = f"{prefix}.first".lstrip(".")
        for name, module in super().named_modules(memo, prefix, *args, **kwargs):
            is_inside = f"{name}.".startswith(f"{hidden}.")
            yield (prefix + name.removeprefix(hidden)).lstrip(".") if is_inside else name, module

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "first":
            self.add_module(name, value)
        elif name in ("momentum", "eps", "track_running_stats"):
            setattr(self.first, name, value)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "first" and "_find_first" in vars(self):
                return self._find_first()
            if name == "first" or name.startswith("_"):
                raise
        # Initialisation loops expect `weight` of any class with "BatchNorm" in its name.
        return getattr(self.first, name)


def _without_the_firsts_name(dual: DualBatchNorm, state: dict, prefix: str, *_: Any) -> None:
    for key in [key for key in state if key.startswith(f"{prefix}first.")]:
        state[prefix + key.removeprefix(f"{prefix}first.")] = state.pop(key)


def _before_loading(dual: DualBatchNorm, state: dict, prefix: str, *_: Any) -> None:
    first = dual.first.state_dict()
    if "first" in dict(dual.named_children()):
        given = {key: state[prefix + key] for key in first if prefix + key in state}
        first |= given
        for key, value in given.items():
            state[f"{prefix}first.{key}"] = state.pop(prefix + key) if "." in key else value
    dual.difference.fill_in(state, prefix, first)
