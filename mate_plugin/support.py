"""Checking a support set, and turning its labels into class numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._torch.trees import map_tensors


class Classes(NamedTuple):
    """Each image's class as the rank of its label within its task, and each task's labels."""

    ranks: list[list[int]]
    names: list[list[Any]]

    @property
    def counts(self) -> list[int]:
        return [len(names) for names in self.names]

    @classmethod
    def of(cls, labels: "Labels", images_shape: Sequence[int]) -> "Classes":
        """`images_shape` is (n,) for one task and (T, n) for several."""
        if isinstance(labels, Classes):
            return labels
        array: Any = labels
        if not isinstance(labels, Tensor):
            array = np.asarray(map_tensors(lambda label: label.cpu(), labels))
        if tuple(array.shape) != tuple(images_shape):
            raise ValueError(
                f"The labels have shape {tuple(array.shape)}, but the support set needs "
                f"{tuple(images_shape)}: one integer or string for each image, not one-hot."
            )
        if 0 in array.shape:
            raise ValueError("The support set is empty.")
        if "float" in str(array.dtype) or "complex" in str(array.dtype):
            raise TypeError(f"Labels must be integers or strings, got {array.dtype}. Use .long().")
        ranks, names = [], []
        for task, row in enumerate(array.tolist() if array.ndim == 2 else [array.tolist()]):
            rank_of = {label: rank for rank, label in enumerate(sorted(set(row)))}
            if len(rank_of) < 2:
                raise ValueError(
                    f"Task {task} has only one class (label {row[0]!r}). "
                    "A support set needs at least two."
                )
            ranks.append([rank_of[label] for label in row])
            names.append(list(rank_of))
        return cls(ranks, names)

    def one_hot(self, like: Tensor) -> Tensor:
        """Y (T, m, n), with the dtype and device of `like`."""
        if len(set(self.counts)) > 1:
            raise ValueError(
                f"The tasks have different numbers of classes, {self.counts}, so their logits "
                "cannot share a tensor. Pass them one at a time."
            )
        ranks = torch.tensor(self.ranks).to(like.device, non_blocking=True)[:, None]
        return like.new_zeros(len(ranks), self.counts[0], ranks.shape[2]).scatter_(1, ranks, 1)


Labels = Tensor | np.ndarray | Sequence[int | str] | Sequence[Sequence[int | str]] | Classes


def as_tasks(features: Tensor, name: str) -> Tensor:
    """(T, n, d), in float32 at least, from either that or one task's (n, d)."""
    if features.ndim not in (2, 3) or not features.is_floating_point() or not features.shape[-1]:
        raise ValueError(
            f"The {name} must be floating point, of shape (images, features) or (tasks, images, "
            f"features); got {features.dtype} {tuple(features.shape)}. Flatten feature maps first."
        )
    features = features if features.dtype == torch.float64 else features.float()
    return features if features.ndim == 3 else features[None]


def require_finite(features: Tensor, name: str) -> None:
    if features.detach().sum().isfinite():
        return
    broken = (~features.isfinite()).any(-1).nonzero().tolist()
    if broken:
        task, image = broken[0]
        raise ValueError(
            f"The {name} are not finite: NaN or infinity in {len(broken)} images, first in image "
            f"{image} of task {task}. Check the images, and whether training has diverged."
        )


def rows_by_class(ranks: Tensor) -> tuple[Tensor, ...]:
    """Each class's rows, in order, for labels that count from 0."""
    return ranks.argsort(stable=True).split(ranks.bincount().tolist())
