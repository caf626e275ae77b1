"""Throw-away copies of modules, which share their tensors with the originals.

This is how a task reaches the layers. Only the modules above the replaced ones are copied. Whatever
keeps hold of a copy, such as an activation checkpoint or another thread, keeps that call's task.
"""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Number
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as BatchOrInstanceNorm

from .trees import leaves_in

__all__ = ["BatchNorm", "BatchOrInstanceNorm"]

BUILT_IN = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_DATA = (Tensor, np.ndarray, Number, str, type(None), torch.dtype, torch.device)


def copy_of[Module: nn.Module](module: Module, /, **attributes: Any) -> Module:
    """`module`, as it would be with these attributes."""
    clone = _shallow_copy(module)
    if "forward" in module.__dict__:  # as accelerate's hooks set it, bound to the original
        clone.__dict__.update(_own_attributes(module, {id(module): clone}))
    clone.__dict__.update(attributes)
    if module._modules:  # containers look there
        clone.__dict__["_modules"] = {k: attributes.get(k, v) for k, v in clone._modules.items()}
    return clone


def with_hook[Module: nn.Module](module: Module, hook: Callable) -> Module:
    """A copy with one more forward hook, which runs last."""
    return copy_of(module, _forward_hooks={**module._forward_hooks, -2: hook})


def with_forward[Module: nn.Module](module: Module, forward: Callable) -> Module:
    """A copy that computes `forward`, between hooks that are still handed the original."""
    hooks = {
        kind: {key: partial(_call_as, module, hook) for key, hook in module.__dict__[kind].items()}
        for kind in HOOKS
    }
    if isinstance(module, nn.LayerNorm) and not torch.compiler.is_compiling():
        # Unless a child has a hook, nn.TransformerEncoderLayer reads the weights directly.
        hooks["_forward_pre_hooks"][-1] = partial(_call_as, module, lambda *_: None)
    clone = _shallow_copy(module)
    clone.__dict__.update(hooks, forward=forward)
    return clone


def at_rest[Module: nn.Module](root: Module) -> Module:
    """A copy of the whole tree, in eval mode, whose calls reach no gradient or buffer of `root`."""
    twins: dict[int, Any] = {id(module): _shallow_copy(module) for module in root.modules()}
    for module in root.modules():
        twins[id(module)].__dict__.update(
            _own_attributes(module, twins),
            training=False,
            _modules={name: twins.get(id(child)) for name, child in module._modules.items()},
            _parameters={name: _detached(value) for name, value in module._parameters.items()},
            _buffers={
                k: v if v is None else v.detach().clone() for k, v in module._buffers.items()
            },
        )
    return twins[id(root)]


def _detached(value: Any) -> Any:
    """With its attributes, such as MAML's fast weights."""
    if not isinstance(value, Tensor):
        return value
    twin = value.clone().detach() if value.is_inference() else value.detach()
    vars(twin).update({name: _detached(part) for name, part in vars(value).items()})
    return twin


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


def own_tensor(module: nn.Module, name: str) -> Tensor | None:
    """Unlike getattr, not one that a property computes or that belongs to a module inside."""
    for place in (module.__dict__, module._parameters, module._buffers):
        if name in place:
            return place[name]
    return None


class CopiedTree:
    """`root`, as it would be with the layers at the given paths replaced."""

    def __init__(self, root: nn.Module, replacements: Mapping[str, nn.Module]) -> None:
        self.copies: dict[str, tuple[nn.Module, nn.Module]] = {}  # each original, and its copy
        self._twins = {id(layer_at(root, path)): layer for path, layer in replacements.items()}
        for path, layer in replacements.items():
            self._attach(root, path, layer)
        self.root = self._twins.get(id(root), root)
        self._before = []
        for original, clone in self.copies.values():
            own = _own_attributes(original, self._twins)
            clone.__dict__.update(own)
            self._before.append((own, list(clone._modules.values())))

    def write_back(self) -> None:
        """Give the originals the data that the call assigned, such as step counters.

        Other objects stay behind, because they may hold a copy, and with it the task.
        """
        for (path, (original, clone)), (before, children) in zip(
            self.copies.items(), self._before, strict=True
        ):
            for name, value in clone.__dict__.items():
                is_new = name not in BUILT_IN and (name not in before or before[name] is not value)
                if is_new and all(isinstance(leaf, _DATA) for leaf in leaves_in(value)):
                    original.__dict__[name] = value
            if list(map(id, clone._modules.values())) != list(map(id, children)):
                raise RuntimeError(
                    f"The call changed the layers in {path or 'the backbone'!r}, which would be "
                    "lost with the task. Make it on net.unwrap()."
                )

    def _attach(self, root: nn.Module, path: str, layer: nn.Module) -> None:
        if not path:
            return
        above, _, name = path.rpartition(".")
        if above not in self.copies:
            original = layer_at(root, above)
            if id(original) not in self._twins:
                clone = self._twins[id(original)] = _shallow_copy(original)
                clone.__dict__["_modules"] = dict(original._modules)
            self.copies[above] = original, self._twins[id(original)]
            self._attach(root, above, self.copies[above][1])
        self.copies[above][1]._modules[name] = layer


def _shallow_copy[Module: nn.Module](module: Module) -> Module:
    clone = object.__new__(type(module))
    clone.__dict__.update(module.__dict__)
    if module._compiled_call_impl is not None:  # bound to the original
        clone.__dict__["_compiled_call_impl"] = None
    return clone


def _own_attributes(module: nn.Module, twins: Mapping[int, nn.Module]) -> dict[str, Any]:
    return {k: _rebound(v, twins) for k, v in module.__dict__.items() if k not in BUILT_IN}


def _rebound(value: Any, twins: Mapping[int, nn.Module]) -> Any:
    """`value`, pointing at the copies: blocks in a plain list, or methods kept on `self`."""
    if isinstance(value, nn.Module):
        return twins.get(id(value), value)
    if isinstance(value, MethodType) and id(value.__self__) in twins:
        return MethodType(value.__func__, twins[id(value.__self__)])
    if isinstance(value, partial):
        parts = (value.func, value.args, value.keywords)
        function, args, keywords = new_parts = _rebound(parts, twins)
        return value if new_parts is parts else partial(function, *args, **keywords)
    if type(value) in (list, tuple, dict):
        old = list(value.values() if isinstance(value, dict) else value)
        new = [_rebound(item, twins) for item in old]
        if any(a is not b for a, b in zip(old, new, strict=True)):
            return type(value)(zip(value, new, strict=True) if isinstance(value, dict) else new)
    return value


def _call_as(original: nn.Module, hook: Callable, _: nn.Module, *args: Any) -> Any:
    return hook(original, *args)
