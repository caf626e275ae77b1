"""The tensors inside whatever a backbone takes or returns."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map


def map_leaves(function: Callable[[Any], Any], values: Any) -> Any:
    """`values`, with each leaf replaced, in containers, dataclasses and namespaces."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, type) or not (is_dataclass(leaf) or isinstance(leaf, SimpleNamespace)):
            return function(leaf)
        twin = copy.copy(leaf)
        for name in getattr(leaf, "__dataclass_fields__", None) or vars(leaf):
            object.__setattr__(twin, name, tree_map(visit, getattr(leaf, name)))
        return twin

    return function(values) if isinstance(values, Tensor) else tree_map(visit, values)


def map_tensors(function: Callable[[Tensor], Tensor], values: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, values)


def leaves_in(values: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, values)
    return found


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_in(values) if isinstance(leaf, Tensor)]


def named_tensors(values: Any) -> dict[str, Tensor]:
    leaves = tree_flatten_with_path(dict(values) if isinstance(values, Mapping) else values)[0]
    return {keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}
