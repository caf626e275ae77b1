"""A task as a value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._torch.trees import map_tensors
from .film import FiLMValues


@dataclass(frozen=True, eq=False)
class Task:
    """What `embed_task` learned from one support set, or from a batch of them.

    It can be detached, moved, indexed, and saved with `torch.save`.

    Attributes:
        embedding: (d,) for one task, or (T, d).
        index: After `task[index]`, the task that each row of a batch belongs to.
        film: After `refine`, FiLM values of the task's own, which are added to the generators'.

    Examples:
        >>> tasks = Task(torch.randn(2, 64))
        >>> tasks[1].embedding.shape, len(tasks[[0, 0, 0, 1, 1]])
        (torch.Size([64]), 5)
    """

    embedding: Tensor
    index: Tensor | None = None
    film: FiLMValues | None = None

    def __len__(self) -> int:
        if self.index is not None:
            return len(self.index)
        return 1 if self.embedding.ndim == 1 else len(self.embedding)

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Task:
        """One task for an integer, several for a slice, and a task a row for a list or tensor."""
        if isinstance(index, int | slice) and self.index is None:
            return self.picked(index)
        if not isinstance(index, int | slice):
            index = torch.as_tensor(index)
            if index.ndim > 1 or index.dtype not in (torch.int32, torch.int64):
                raise IndexError(
                    "A task's index holds one integer a row: the number of that row's task. "
                    f"Got {index.dtype} of shape {tuple(index.shape)}."
                )
        embedding = torch.atleast_2d(self.embedding)
        rows = (
            torch.arange(len(self), device=embedding.device) if self.index is None else self.index
        )
        rows = rows[index.to(rows.device) if isinstance(index, Tensor) else index]
        return self.picked(rows) if rows.ndim == 0 else Task(embedding, rows, self.film)

    def picked(self, tasks: int | slice | Tensor) -> Task:
        """These of the tasks that it holds, whatever its `index`."""
        embedding = torch.atleast_2d(self.embedding)[tasks]
        rows: Any = tasks if embedding.ndim == 2 else (tasks, None)
        return Task(embedding, None, self.film and self.film[rows])

    def detach(self) -> Task:
        """The same task, cut from the graph of pass 1."""
        return map_tensors(Tensor.detach, self)

    def to(self, target: torch.device | str | torch.dtype) -> Task:
        """The same task on another device, or in another dtype."""
        embedding = self.embedding.to(target)
        index = None if self.index is None else self.index.to(embedding.device)
        film = self.film and replace(self.film, tensor=self.film.tensor.to(target))
        return Task(embedding, index, film)


class Episode(NamedTuple):
    """The conditioned outputs for a support and a query set, and their task's embedding.

    Attributes:
        support: The backbone's output for the support set, with the task axis if it had one.
        query: Likewise for the queries.
        embedding: (d,) or (T, d). `task` gives it as a `Task`.

    Examples:
        >>> from torch import nn
        >>> from mate_plugin import wrap_backbone
        >>> support, query = torch.randn(4, 8), torch.randn(6, 8)
        >>> net = wrap_backbone(nn.BatchNorm1d(8), support)
        >>> episode = net(query, support_images=support, support_labels=[0, 0, 1, 1])
        >>> episode.query.shape, episode.task.embedding.shape
        (torch.Size([6, 8]), torch.Size([8]))
    """

    support: Any
    query: Any
    embedding: Tensor

    @property
    def task(self) -> Task:
        return Task(self.embedding)


def check_rows(task: Task, images: Any, stacked: bool) -> None:
    """That each image has one task. `stacked` images are (tasks, rows, …)."""
    if len(task) == 1 and task.index is None:
        return
    if not isinstance(images, Tensor):
        raise TypeError("With several tasks, the first argument must be one tensor of images.")
    if not stacked and task.index is None:
        raise ValueError(
            f"There are {len(task)} tasks for a flat batch of {len(images)} images, and no way to "
            "tell whose rows are whose. Pass images as (tasks, rows, …), or pass task[index] with "
            "each row's task number."
        )
    if len(task) != len(images):
        raise ValueError(
            f"The task has {len(task)} entries, but the images' first axis has {len(images)} "
            f"{'tasks' if stacked else 'rows'}. They must match."
        )


torch.serialization.add_safe_globals([Task])
torch.export.register_dataclass(Task, serialized_type_name="mate_plugin.Task")
