"""What `MATEModel.conditioned` returns."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .trees import tensors_in

if TYPE_CHECKING:
    from .model import MATEModel
    from .task import Task


class StandIn(nn.Module):
    """The backbone, or its part at `path`, with one task applied to every call that takes images.

    Each call is conditioned afresh, so a stand-in follows the model's weights and mode.
    """

    def __init__(self, net: MATEModel, task: Task, path: str = "") -> None:
        super().__init__()
        self._net, self._task, self._path, self.training = net, task, path, net.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._path:
            return self._call("forward", *args, **kwargs)
        return self._net(*args, task=self._task, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_net":
            return super().__getattr__(name)
        value = getattr(self._part(), name)
        if getattr(value, "__self__", None) is self._part():
            return partial(self._call, name)
        return self._stand_in_for(value)

    def __getitem__(self, index: Any) -> Any:
        return self._stand_in_for(self._part()[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self._stand_in_for, self._part())

    def _part(self) -> Any:
        return self._net._backbone.get_submodule(self._path)

    def _stand_in_for(self, value: Any) -> Any:
        """`value`, or stand-ins wherever it holds conditioned layers."""
        film, backbone = self._net.mate.film, self._net._backbone
        if isinstance(value, list | tuple) and any(isinstance(v, nn.Module) for v in value):
            return list(map(self._stand_in_for, value))
        if film is None or not isinstance(value, nn.Module):
            return value
        if {backbone.get_submodule(site.path) for site in film.sites}.isdisjoint(value.modules()):
            return value
        for path, module in backbone.named_modules():
            if module is value:
                return StandIn(self._net, self._task, path)
        parts = map(self._stand_in_for, value.children())  # a slice of a container
        return nn.Sequential(*parts) if isinstance(value, nn.Sequential) else list(parts)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if not tensors_in((args, kwargs)):
            return getattr(self._part(), name)(*args, **kwargs)
        if not args or not isinstance(args[0], Tensor):
            raise TypeError(f"To be conditioned, {name} needs one tensor as its first argument.")
        return self._net._call(f"{self._path}.{name}".lstrip("."), self._task, args, kwargs)
