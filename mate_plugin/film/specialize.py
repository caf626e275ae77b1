"""Folding one task into a plain copy of the backbone."""

import copy
from typing import Any

from torch import Tensor, nn

from .site import Site


def folded_norm(site: Site, norm: Any, scale: Tensor, shift: Tensor) -> nn.Module:
    """`norm`, changed in place to apply the (C,) `scale` and `shift` too."""
    if not site.foldable:
        raise ValueError(
            f"The task cannot be folded into {site.path!r}: {type(norm).__name__} does more than "
            f"scale and shift by its weight and bias. Wrap with exclude=[{site.path!r}], or move "
            "its activation into a child named `act`, after one named `drop`."
        )
    for name, value in site.fold(norm, scale, shift).items():
        setattr(norm, name, value if name in norm._buffers else nn.Parameter(value))
    for flag in {"affine", "elementwise_affine"} & vars(norm).keys():
        setattr(norm, flag, True)
    return norm


def copy_with(backbone: nn.Module, norms: dict[nn.Module, nn.Module]) -> nn.Module:
    """A deep copy that holds the given norms wherever the backbone refers to the old ones."""
    return copy.deepcopy(backbone, {id(old): new for old, new in norms.items()})
