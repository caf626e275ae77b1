"""What `MATEModel.conditioned` returns."""

from collections.abc import Iterator
from functools import partial
from types import MethodType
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
        if isinstance(value, MethodType | partial) and (
            self._path or not hasattr(type(self._net), name)
        ):
            return value if name == "save_pretrained" else partial(self._call, name)
        return self._conditioned(value)

    def __getitem__(self, index: Any) -> Any:
        return self._conditioned(self._as_base()[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self._conditioned, self._as_base())

    def __len__(self) -> int:
        return len(self._base)

    def __bool__(self) -> bool:
        return True

    def _model(self) -> Any:
        return self._net if self._path else self._as_base()

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._model()._call(f"{self._path}.{name}".lstrip("."), self._task, args, kwargs)

    def _conditioned(self, value: Any) -> Any:
        """`value`, with the task applied wherever it holds conditioned layers."""
        net = self._model()
        film, backbone = net.mate.film, net.unwrap()
        if isinstance(value, list | tuple) and any(isinstance(v, nn.Module) for v in value):
            return list(map(self._conditioned, value))
        if film is None or not isinstance(value, nn.Module):
            return value
        if {backbone.get_submodule(site.path) for site in film.sites}.isdisjoint(value.modules()):
            return value
        for path, module in backbone.named_modules():
            if module is value:
                return _ConditionedPart(net, self._task, module, path)
        parts = map(self._conditioned, value.children())  # a slice of a container
        return nn.Sequential(*parts) if isinstance(value, nn.Sequential) else list(parts)


class _ConditionedPart(ConditionedModel):
    """Its hooks are the real part's, and so run inside the call."""

    __call__ = ConditionedModel.forward

    def __init__(self, net: nn.Module, task: Task, part: nn.Module, path: str) -> None:
        super().__init__(net, task, part, path)
        self._shares_hooks()
