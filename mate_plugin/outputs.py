"""Getting images into a backbone and features out of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from .trees import map_tensors

Select = int | str | Callable[[Any], Tensor] | None


def pick_features(output: Any, select: Select, rows: int) -> Tensor:
    """The (rows, d) features in a backbone's output."""
    if callable(select):
        features = select(output)
    elif isinstance(output, Tensor):  # some backbones return more only in training
        features = output
    elif select is not None:
        try:
            by_key = isinstance(select, int) or isinstance(output, Mapping)
            features = output[select] if by_key else getattr(output, str(select))
        except (LookupError, AttributeError, TypeError):
            raise ValueError(f"select={select!r} is not in {_contents(output)}.") from None
    elif len(tensors := _tensors(output)) == 1:
        (features,) = tensors.values()
    else:
        raise ValueError(
            f"It is ambiguous where the features are in {_contents(output)}. Say which with "
            "select=: a key, a position, or a function of the output."
        )
    if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != rows:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise ValueError(
            f"The features must be a tensor with a row for each of the {rows} images, got {found}. "
            "Pass select=, a function from the backbone's output to such a tensor."
        )
    return features.flatten(1)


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


def _tensors(output: Any) -> dict[str, Tensor]:
    leaves = tree_flatten_with_path(dict(output) if isinstance(output, Mapping) else output)[0]
    return {keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def _contents(output: Any) -> str:
    listed = ", ".join(f"{path} {tuple(t.shape)}" for path, t in _tensors(output).items())
    return f"the backbone's output, a {type(output).__name__}" + f" of {listed}" * bool(listed)
