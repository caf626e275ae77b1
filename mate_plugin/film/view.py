"""A throw-away copy of a module tree, with some layers replaced.

This is how a task reaches the layers. Only the modules above the replaced ones are copied, and
the copies share their tensors with the originals. Whatever keeps hold of a copy, such as an
activation checkpoint or another thread, keeps that call's task with it.
"""

from collections.abc import Mapping
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)

BUILT_IN = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}


def shallow_copy(module: Module) -> Module:
    clone = object.__new__(type(module))
    clone.__dict__.update(module.__dict__)
    if module._compiled_call_impl is not None:  # bound to the original
        clone.__dict__["_compiled_call_impl"] = None
    return clone


def layer_at(root: nn.Module, path: str) -> nn.Module:
    layer: Any = root
    for name in path.split(".") if path else ():
        layer = layer._modules.get(name)
        if layer is None:
            raise RuntimeError(
                f"The backbone has no layer {path!r} any more. Replace, fuse or compile parts of "
                "it before wrapping; to compile it whole, compile the wrapped model."
            )
    return layer


class View:
    """`root`, as it would be with the layers at the given paths replaced."""

    def __init__(self, root: nn.Module, replacements: Mapping[str, nn.Module]) -> None:
        self._copies: dict[str, tuple[nn.Module, nn.Module]] = {}
        self._twins = {id(layer_at(root, path)): layer for path, layer in replacements.items()}
        for path, layer in replacements.items():
            if path:
                parent, _, name = path.rpartition(".")
                self._copy(root, parent)._modules[name] = layer
        self.root = self._twins[id(root)] if replacements else root
        self._before = []
        for original, clone in self._copies.values():
            own = {k: self._rebound(v) for k, v in original.__dict__.items() if k not in BUILT_IN}
            clone.__dict__.update(own)
            self._before.append(own)

    def write_back(self) -> None:
        """Give the originals the attributes that the call rebound, such as step counters."""
        for (original, clone), before in zip(self._copies.values(), self._before, strict=True):
            for name, value in clone.__dict__.items():
                if name not in BUILT_IN and (name not in before or before[name] is not value):
                    original.__dict__[name] = value

    def _copy(self, root: nn.Module, path: str) -> nn.Module:
        if path not in self._copies:
            original = layer_at(root, path)
            clone = self._twins.get(id(original))
            if clone is None:
                clone = self._twins[id(original)] = shallow_copy(original)
                clone.__dict__["_modules"] = dict(original._modules)
            self._copies[path] = (original, clone)
            if path:
                parent, _, name = path.rpartition(".")
                self._copy(root, parent)._modules[name] = clone
        return self._copies[path][1]

    def _rebound(self, value: Any) -> Any:
        """`value`, pointing at the copies: blocks in a plain list, or methods kept on `self`."""
        if isinstance(value, nn.Module):
            return self._twins.get(id(value), value)
        if isinstance(value, MethodType) and id(value.__self__) in self._twins:
            return MethodType(value.__func__, self._twins[id(value.__self__)])
        if isinstance(value, partial):
            parts = (value.func, value.args, value.keywords)
            function, args, keywords = new_parts = self._rebound(parts)
            return value if new_parts is parts else partial(function, *args, **keywords)
        if type(value) in (list, tuple, dict):
            old = list(value.values() if isinstance(value, dict) else value)
            new = [self._rebound(item) for item in old]
            if any(a is not b for a, b in zip(old, new, strict=True)):
                return type(value)(zip(value, new, strict=True) if isinstance(value, dict) else new)
        return value
