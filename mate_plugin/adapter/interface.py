"""Getting images into a backbone and features out of it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.copies import CopiedTree, layer_at, with_hook
from .._torch.probing import leaving_no_trace
from .._torch.trees import map_tensors, named_tensors
from ..film.probe import Run

Select = int | str | Callable[[Any], Tensor] | None


@dataclass(frozen=True)
class Interface:
    """How the backbone is called, and what it gives."""

    image_dims: int  # of a batch without a task axis
    method: str
    parameters: tuple[str, ...]  # the names of that method's arguments
    select: Select
    layer: str | None = None  # whose output is read, in place of the backbone's
    feature_dim: int = 0

    @staticmethod
    def on_example(method: str, example: Tensor, kwargs: dict[str, Any]) -> Run:
        """For batches that repeat the example's first and last image, as the probes' do."""

        def run(backbone: nn.Module, images: Tensor) -> Any:
            rows = torch.tensor([0, -1]).repeat(len(images) // 2)
            return call_method(method, (), take_rows(kwargs, len(example), rows), backbone, images)

        return run

    @classmethod
    def of(
        cls, backbone: nn.Module, example: Tensor, method: str, select: Select, run: Run
    ) -> "Interface":
        pair = example[[0, -1]]
        with leaving_no_trace(backbone):
            try:
                output = run(backbone, pair)
            except Exception as error:
                error.add_note(
                    f"The backbone failed on example_images, {example.dtype} of shape "
                    f"{tuple(example.shape)} on {example.device}. They must be one batch without "
                    "a task axis, preprocessed. Further arguments go in example_kwargs."
                )
                raise
        parameters = tuple(inspect.signature(getattr(backbone, method)).parameters)
        interface = cls(example.ndim, method, parameters, select)
        if isinstance(select, str) and _part(output, select) is None:
            if select in dict(backbone.named_modules(remove_duplicate=False)):
                interface = replace(interface, select=None, layer=select)
            elif not is_returned_in_training(backbone, pair, run, select):
                raise ValueError(f"select={select!r} is no layer, and not in {_contents(output)}.")
        with leaving_no_trace(backbone):
            output = output if interface.layer is None else interface.tapped(run, backbone, pair)
        return replace(interface, feature_dim=interface.features_in(output, 2).shape[1])

    def tapped(self, run: Run, backbone: nn.Module, images: Tensor) -> Any:
        """What `run` returns, or what the selected layer does on the way."""
        if self.layer is None:
            return run(backbone, images)
        outputs, with_gradients = [], torch.is_grad_enabled()

        def keep(layer: nn.Module, args: tuple, output: Any) -> Any:
            if with_gradients and not torch.is_grad_enabled():
                raise RuntimeError(
                    f"select={self.layer!r} ran without gradients. If it is checkpointed, pass "
                    "use_reentrant=False, or select a layer around the checkpoint."
                )
            outputs.append(output)
            return map_tensors(torch.clone, output)  # what follows may work in place

        tree = CopiedTree(backbone, {self.layer: with_hook(layer_at(backbone, self.layer), keep)})
        run(tree.root, images)
        tree.write_back()
        if len(outputs) != 1:
            raise ValueError(f"select={self.layer!r} ran {len(outputs)} times. It must run once.")
        return outputs[0]

    def features_in(self, output: Any, rows: int) -> Tensor:
        """The (rows, d) features in an output."""
        if callable(self.select):
            features = self.select(output)
        elif isinstance(output, Tensor):  # some backbones return more only in training
            features = output
        elif self.select is not None:
            if (features := _part(output, self.select)) is None:
                raise ValueError(f"select={self.select!r} is not in {_contents(output)}.")
        elif len(tensors := named_tensors(output)) == 1:
            (features,) = tensors.values()
        else:
            raise ValueError(
                f"It is ambiguous where the features are in {_contents(output)}. Say which with "
                "select=: a key, a position, a layer, or a function of the output."
            )
        if not isinstance(features, Tensor) or features.ndim < 2 or features.shape[0] != rows:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise ValueError(
                f"The features must be a tensor with a row for each of the {rows} images, got "
                f"{found}. Pass select=, a function from the backbone's output to such a tensor."
            )
        return features.flatten(1)

    def features(self, args: tuple, kwargs: dict, backbone: nn.Module, images: Tensor) -> Tensor:
        def run(backbone: nn.Module, images: Tensor) -> Any:
            return call_method(self.method, args, kwargs, backbone, images)

        return self.features_in(self.tapped(run, backbone, images), images.shape[0])


def call_method(method: str, args: tuple, kwargs: dict, backbone: nn.Module, *images: Any) -> Any:
    """`method` may be a dotted path. A `forward` is called through its module, for the hooks."""
    target: Any = backbone
    for name in method.split("."):
        target = target if name == "forward" else getattr(target, name)
    return target(*images, *args, **kwargs)


def merge_task_axis(values: Any, leading: Sequence[int]) -> Any:
    """Every (T, rows, …) tensor in `values` as (T·rows, …)."""
    return map_tensors(lambda t: t.flatten(0, 1) if t.shape[:2] == leading else t, values)


def split_task_axis(values: Any, leading: Sequence[int]) -> Any:
    """Every (T·rows, …) tensor in `values` as (T, rows, …)."""
    rows = (leading[0] * leading[1],)
    return map_tensors(lambda t: t.unflatten(0, leading) if t.shape[:1] == rows else t, values)


def take_rows(values: Any, total: int, rows: Tensor | slice) -> Any:
    """Some rows of every tensor in `values` that has one for each of `total` images."""
    return map_tensors(lambda t: t[rows] if t.shape[:1] == (total,) else t, values)


def _part(output: Any, key: int | str) -> Any:
    if not isinstance(output, Tensor):
        with suppress(LookupError, AttributeError, TypeError):
            by_key = isinstance(key, int) or isinstance(output, Mapping)
            return output[key] if by_key else getattr(output, str(key))
    return None


def is_returned_in_training(backbone: nn.Module, images: Tensor, run: Run, key: str) -> bool:
    with leaving_no_trace(backbone, training=True):
        return _part(run(backbone, images), key) is not None


def _contents(output: Any) -> str:
    listed = ", ".join(f"{path} {tuple(t.shape)}" for path, t in named_tensors(output).items())
    return f"the backbone's output, a {type(output).__name__}" + f" of {listed}" * bool(listed)
