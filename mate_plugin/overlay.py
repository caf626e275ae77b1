"""A module that adds to another one without renaming anything in it."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

BASE = "_mate_base"


class Overlay(nn.Module):
    """Holds a base module as a child whose name never shows.

    The base's keys, parameter names and attributes are the overlay's own. A checkpoint holds all
    the keys of the child named `_addition`, or none, and then `_seed` derives them from the base.
    """

    _addition: str

    def __init__(self, base: nn.Module | None) -> None:
        super().__init__()
        self._loading = ("", False)  # the prefix, and whether to seed afterwards
        if base is not None:
            self._modules[BASE] = base
            self.training = base.training
        self.register_state_dict_post_hook(_after_saving)
        self.register_load_state_dict_post_hook(_after_loading)

    def _seed(self) -> None:
        raise NotImplementedError

    def _seeded_by(self, keys: list[str]) -> bool:
        """Whether loading these keys of the base outdates the addition."""
        return bool(keys)

    def __getattr__(self, name: str) -> Any:
        modules = self.__dict__.get("_modules", {})
        if name in modules or BASE not in modules or name.startswith("__"):
            return super().__getattr__(name)
        if name in self._parameters or name in self._buffers:
            return super().__getattr__(name)
        return getattr(modules[BASE], name)

    def __setattr__(self, name: str, value: Any) -> None:
        modules = self.__dict__.get("_modules", {})
        base = modules.get(BASE)
        own = name in self.__dict__ or name in modules or hasattr(type(self), name)
        if own or base is None or not hasattr(base, name):
            super().__setattr__(name, value)
        elif name in base._parameters and isinstance(value, Tensor):
            base._parameters[name] = value  # torch.func.functional_call swaps in plain tensors
        else:
            setattr(base, name, value)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        hidden = f"{prefix}.{BASE}" if prefix else BASE
        for name, module in super().named_modules(memo, prefix, remove_duplicate):
            if name == hidden or name.startswith(f"{hidden}."):
                name = (prefix + name.removeprefix(hidden)).lstrip(".")
            yield name, module

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        # Layers look their checkpoint version up under their real, hidden path.
        versions = getattr(state_dict, "_metadata", {})
        state: Any = OrderedDict(state_dict)
        state._metadata = {f"{BASE}.{k}".rstrip("."): v for k, v in versions.items()} | versions
        return super().load_state_dict(state, strict, assign)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        addition = f"{prefix}{self._addition}."
        given = [key for key in state_dict if key.startswith(prefix)]
        added = {key for key in given if key.startswith(addition)}
        missing = [
            key
            for key in (self.state_dict(prefix=prefix) if added else ())
            if key.startswith(addition) and key not in added
            if not key.endswith("num_batches_tracked")
        ]
        if missing:
            raise RuntimeError(
                f"The checkpoint holds part of an adapter: {len(missing)} keys are missing, first "
                f"{missing[0]!r}. Wrap with the options it was trained with, and do not filter its "
                f"keys; or drop every key under {addition!r} to load the backbone alone."
            )
        own = tuple(f"{prefix}{name}." for name in self._modules if name != BASE)
        plain = [key.removeprefix(prefix) for key in given if not key.startswith(own)]
        if BASE in self._modules:
            for key in plain:
                state_dict[f"{prefix}{BASE}.{key}"] = state_dict.pop(prefix + key)
        self._loading = (prefix, not added and self._seeded_by(plain))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _after_saving(module: Overlay, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    if BASE not in module._modules:
        return
    hidden = f"{prefix}{BASE}."
    for key in [key for key in state if key.startswith(prefix)]:
        state[key.replace(hidden, prefix, 1)] = state.pop(key)
    versions = getattr(state, "_metadata", {})
    for key in [key for key in versions if f"{key}.".startswith(hidden)]:
        versions[f"{key}.".replace(hidden, prefix, 1).rstrip(".")] = versions[key]


def _after_loading(module: Overlay, problems: Any) -> None:
    prefix, seed = module._loading
    if seed:
        module._seed()
        addition = f"{prefix}{module._addition}."
        problems.missing_keys[:] = [k for k in problems.missing_keys if not k.startswith(addition)]
    for keys in problems:
        keys[:] = [key.replace(f"{prefix}{BASE}.", prefix, 1) for key in keys]
