"""Dual batch normalisation (Xie et al., CVPR 2020), as MATE uses it."""

import copy
from collections import OrderedDict
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .overlay import BASE, Overlay

HOOKS = [name for name in vars(nn.Module()) if name.startswith(("_forward_", "_backward_"))]


class DualBatchNorm(Overlay):
    """Two norms, so that FiLM's shifted activations do not spoil the unconditioned statistics.

    `first` is the norm that you pass, and `second` starts as a copy of it. The first's keys and
    attributes are unchanged, and a checkpoint without the second's keys seeds it again.

    Examples:
        >>> import torch
        >>> dual = DualBatchNorm(nn.BatchNorm2d(8))
        >>> _ = dual(torch.randn(4, 8, 5, 5), conditioned=True)
        >>> int(dual.first.num_batches_tracked), int(dual.second.num_batches_tracked)
        (0, 1)

    Raises:
        TypeError: `norm` is not a BatchNorm.
        ValueError: `norm` is lazy and has not run yet.
    """

    _addition = "second"

    def __init__(self, norm: nn.Module) -> None:
        super().__init__(norm)
        self.second = _twin(norm)

    @classmethod
    def beside(cls, backbone: nn.Module, path: str) -> "DualBatchNorm":
        """A dual norm whose first stays where it is: `backbone` saves, moves and converts it."""
        dual = cls(backbone.get_submodule(path))
        del dual._modules[BASE]
        dual._find_first = partial(nn.Module.get_submodule, backbone, path)
        return dual

    @property
    def first(self) -> nn.Module:
        return self._modules[BASE] if BASE in self._modules else self._find_first()  # type: ignore[return-value]

    # Initialisation loops expect these of any class with "BatchNorm" in its name.
    weight = property(lambda self: self.first.weight)
    bias = property(lambda self: self.first.bias)

    def forward(self, x: Tensor, *args: Any, conditioned: bool = False, **kwargs: Any) -> Tensor:
        """Normalise with the first norm, or with the second if `conditioned`."""
        return (self.second if conditioned else self.first)(x, *args, **kwargs)

    def _seed(self) -> None:
        self.second.load_state_dict(self.first.state_dict())


def _twin(norm: nn.Module) -> nn.Module:
    if not isinstance(norm, _BatchNorm):
        raise TypeError(f"DualBatchNorm needs a BatchNorm layer, got {type(norm).__name__}.")
    if any(nn.parameter.is_lazy(tensor) for tensor in (*norm.parameters(), *norm.buffers())):
        raise ValueError("The norm is lazy and has no size yet. Run one batch through it first.")
    # Hooks are left behind: copying one copies whatever it is bound to.
    return copy.deepcopy(norm, {id(getattr(norm, name)): OrderedDict() for name in HOOKS})
