"""Modules that add to another one without renaming anything in it."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from .copies import BUILT_IN, copy_of


class Overlay(nn.Module):
    """Takes the place of a base module: the base's children, tensors and attributes are its own.

    So its tree and its keys agree, and tools that walk, shard or clone it need to know nothing.
    """

    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        self.__dict__.update(_base=base, _version=base._version, training=base.training)
        share_tensors(self, base)
        self._modules.update(base._modules)
        self.__dict__["_agreed"] = dict(base._modules)
        self.register_state_dict_post_hook(_after_saving)
        self.register_load_state_dict_post_hook(_after_loading)

    def _as_base(self) -> Any:
        """The base itself. For a clone, as DataParallel and learn2learn make, a clone of it."""
        base = self._base
        if self._is_clone():
            own = {k: v for k, v in self.__dict__.items() if k in base._parameters}
            own |= {k: v for k, v in vars(self).items() if k in vars(base).keys() - _OURS}
            own |= {name: getattr(self, name) for name in ("_parameters", "_buffers", "training")}
            return copy_of(base, _modules={k: self._modules[k] for k in self._agreed}, **own)
        self._agree()
        return base

    def _agree(self) -> None:
        """Pass on the children that were replaced, added or removed on either side."""
        ours, theirs, agreed = self._modules, self._base._modules, self._agreed
        for name in [] if self._is_clone() else [*theirs, *(k for k in agreed if k not in theirs)]:
            now, before = ours.get(name, _GONE), agreed.get(name, _GONE)
            child = theirs.get(name, _GONE) if now is before else now
            for children in (ours, theirs, agreed) if child is not before else ():
                if child is _GONE:
                    children.pop(name, None)
                else:
                    children[name] = child

    def _is_clone(self) -> bool:
        return self._parameters is not self._base._parameters

    def _shares_hooks(self) -> None:
        hooks = {k: v for k, v in vars(self._base).items() if k.startswith(("_forward", "_backw"))}
        self.__dict__.update({k: v for k, v in hooks.items() if k in BUILT_IN})

    def _additions(self) -> dict[str, nn.Module]:
        return {k: v for k, v in self._modules.items() if v is not None and k not in self._agreed}

    def _parts(self) -> list[nn.Module]:
        return [self._as_base(), *self._additions().values()]

    def __getattr__(self, name: str) -> Any:
        if "_base" not in self.__dict__ or name.startswith("__"):
            return super().__getattr__(name)
        if name in self._modules and name not in self._agreed:
            return self._modules[name]
        return getattr(self._as_base(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = "_base" not in self.__dict__ or name in self.__dict__ or hasattr(type(self), name)
        if ours or self._is_clone() or not (hasattr(self._base, name) or isinstance(value, Tensor)):
            super().__setattr__(name, value)
        else:
            setattr(self._as_base(), name, value)
            self._agree()

    def __delattr__(self, name: str) -> None:
        if self._is_clone() or name in self.__dict__ or name in self._additions():
            super().__delattr__(name)
        else:
            delattr(self._as_base(), name)
            self._agree()

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        self._agree()

    def named_children(self) -> Any:
        self._agree()
        return super().named_children()

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        self._agree()
        return super().named_modules(*args, **kwargs)

    # The base is no child, so whatever its class overrides has to be called for it.

    def train(self, mode: bool = True) -> Self:
        for module in self._parts():
            module.train(mode)
        self.training = mode
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        for module in self._parts():
            module.apply(fn)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for module in self._parts():
            module.requires_grad_(requires_grad)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        for module in self._parts():
            module.to(*args, **kwargs)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._as_base()._apply(fn, **{} if recurse else {"recurse": False})
        for module in self._additions().values() if recurse else ():
            module._apply(fn)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        base = self._as_base()
        for hook in base._state_dict_pre_hooks.values():
            hook(base, prefix, keep_vars)
        base._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        metadata, strict, missing, unexpected, errors = rest
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *rest)
        strays: list[str] = []
        load = self._as_base()._load_from_state_dict
        load(state_dict, prefix, metadata, strict, missing, strays, errors)
        added = tuple(f"{prefix}{name}." for name in self._additions())
        unexpected += [key for key in strays if not key.startswith(added)]


_OURS = BUILT_IN | {"_base", "_agreed", "forward"}
_GONE: Any = object()


def share_tensors(module: nn.Module, source: nn.Module) -> None:
    """Make the parameters and buffers of `source` those of `module` too, now and later."""
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        module.__dict__[name] = source.__dict__[name]


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made it."""
    return module.__dict__.get("_is_replica", False)


def _after_saving(module: Overlay, *args: Any) -> None:
    for hook in module._base._state_dict_hooks.values():
        hook(module._base, *args)


def _after_loading(module: Overlay, problems: Any) -> None:
    for hook in module._base._load_state_dict_post_hooks.values():
        hook(module._base, problems)
