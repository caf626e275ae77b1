"""The tensors inside whatever a backbone takes or returns."""

import copy
from collections.abc import Callable
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map


def map_tensors(function: Callable[[Tensor], Tensor], values: Any) -> Any:
    """`values`, with each tensor replaced, in containers, dataclasses and namespaces."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if isinstance(leaf, type) or not (is_dataclass(leaf) or isinstance(leaf, SimpleNamespace)):
            return leaf
        twin = copy.copy(leaf)
        for name in getattr(leaf, "__dataclass_fields__", None) or vars(leaf):
            object.__setattr__(twin, name, tree_map(visit, getattr(leaf, name)))
        return twin

    return function(values) if isinstance(values, Tensor) else tree_map(visit, values)


def tensors_in(values: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, values)
    return found
