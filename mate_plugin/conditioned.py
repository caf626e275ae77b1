"""What `MATEModel.conditioned` returns."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from ._torch.overlay import Overlay
from .task import Task


class ConditionedModel(Overlay):
    """A wrapped model with one task applied to every call: of itself, a method or a part.

    Each call is conditioned afresh, so it follows the model's weights and mode.
    """

    def __init__(
        self, net: nn.Module, task: Task, part: nn.Module | None = None, path: str = ""
    ) -> None:
        super().__init__(net if part is None else part)
        vars(self).update(_net=net, _task=task, _path=path)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(
            "forward" if self._path else self._net.mate.interface.method, *args, **kwargs
        )

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if "_task" not in vars(self):
            return value
        owner = self._base if self._path else self._net.unwrap()
        if (
            getattr(type(owner), name, None)
            and callable(value)
            and not isinstance(value, nn.Module)
        ):
            return partial(self._call, name)
        return self._conditioned(value)

    def __getitem__(self, index: Any) -> Any:
        return self._conditioned(self._base[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self._conditioned, self._base)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        net = self._net if self._path else self._as_base()
        return net._call(f"{self._path}.{name}".lstrip("."), self._task, args, kwargs)

    def _conditioned(self, value: Any) -> Any:
        """`value`, with the task applied wherever it holds conditioned layers."""
        film, backbone = self._net.mate.film, self._net.unwrap()
        if isinstance(value, list | tuple) and any(isinstance(v, nn.Module) for v in value):
            return list(map(self._conditioned, value))
        if film is None or not isinstance(value, nn.Module):
            return value
        if {backbone.get_submodule(site.path) for site in film.sites}.isdisjoint(value.modules()):
            return value
        for path, module in backbone.named_modules():
            if module is value:
                return _ConditionedPart(self._net, self._task, module, path)
        parts = map(self._conditioned, value.children())  # a slice of a container
        return nn.Sequential(*parts) if isinstance(value, nn.Sequential) else list(parts)


class _ConditionedPart(ConditionedModel):
    """Its hooks are the real part's, and so run inside the call."""

    __call__ = ConditionedModel.forward

    def __init__(self, net: nn.Module, task: Task, part: nn.Module, path: str) -> None:
        super().__init__(net, task, part, path)
        self._shares_hooks()
