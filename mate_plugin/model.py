"""The wrapped model."""

from collections.abc import Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from . import adapter_file
from .adapter import Adapter
from .film.supply import Film
from .outputs import merge_task_axis, pick_features, split_task_axis, take_rows
from .overlay import BASE, Overlay
from .stand_in import StandIn
from .summary import summarize
from .support import Labels
from .task import Task
from .trees import tensors_in


class Episode(NamedTuple):
    """The conditioned outputs for a support and a query set, and their task's embedding.

    Attributes:
        support: The backbone's output for the support set, with the task axis if it had one.
        query: Likewise for the queries.
        embedding: (d,) or (T, d). `task` gives it as a `Task`.

    Examples:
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


class MATEModel(Overlay):
    """A backbone that can be conditioned on a task. `wrap_backbone` makes one.

    The backbone's attributes, parameter names and `state_dict` keys are this module's own, and
    every addition is under `mate`. Images with one more leading axis than the example are
    (tasks, rows, …), and the output keeps that axis.

    Examples:
        >>> from mate_plugin import wrap_backbone
        >>> support, labels = torch.randn(3, 4, 8), torch.tensor([0, 0, 1, 1]).repeat(3, 1)
        >>> net = wrap_backbone(nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5)), support[0])
        >>> tasks = net.embed_task(support, labels)
        >>> net(support, task=tasks).shape
        torch.Size([3, 4, 5])
        >>> type(net.specialize(tasks[0])).__name__
        'Sequential'
    """

    _addition = "mate"

    def __init__(self, backbone: nn.Module, adapter: Adapter) -> None:
        super().__init__(backbone)
        self.mate = adapter

    @property
    def _backbone(self) -> nn.Module:
        return cast(nn.Module, self._modules[BASE])

    def forward(
        self,
        *args: Any,
        task: Task | None = None,
        support_images: Tensor | None = None,
        support_labels: Labels | None = None,
        support_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """The backbone's output: as it was, conditioned on a task, or for a whole episode.

        `net(images)` is the backbone as it was, and `net(images, task=task)` is pass 2.
        `net(query_images, support_images=…, support_labels=…)` runs both passes and returns an
        `Episode`; use that form under DataParallel and DistributedDataParallel. Other arguments
        go to the backbone; for the support set, `support_kwargs` overrides them.

        Raises:
            ValueError: The rows do not match the tasks.
        """
        interface = self.mate.interface
        if task is not None and not isinstance(task, Task):
            if "task" not in interface.parameters:
                raise TypeError(f"task must come from embed_task, got {type(task).__name__}.")
            kwargs["task"], task = task, None
        if not args and interface.parameters and interface.parameters[0] in kwargs:
            args = (kwargs.pop(interface.parameters[0]),)
        if not args or any(isinstance(value, Task) for value in args):
            raise TypeError("Pass the images first, and a task by name: net(images, task=task).")
        if support_images is None and support_labels is None:
            return self._call(interface.method, task, args, kwargs)
        if support_images is None or support_labels is None or task is not None:
            raise ValueError("An episode takes support_images and support_labels, and no task.")
        if self.__dict__.get("_is_replica") and support_images.ndim == interface.image_dims:
            raise ValueError(
                "DataParallel would split one task's support set between devices. Give the "
                "images and labels a leading task axis."
            )
        chunk_size = kwargs.pop("chunk_size", None)
        shared = {k: v for k, v in kwargs.items() if k not in (support_kwargs or {})}
        if any(t.shape[:1] == args[0].shape[:1] for t in tensors_in((args[1:], shared))):
            raise ValueError(
                "An argument has a row for each query, so it cannot serve the support set too. "
                "Pass it by name, and the support set's own in support_kwargs."
            )
        for_support = (support_images, *args[1:]), kwargs | (support_kwargs or {})
        task = self.embed_task(
            support_images, support_labels, *args[1:], chunk_size=chunk_size, **for_support[1]
        )
        films = self._films(task, support_images.device)
        support = self._call(interface.method, task, *for_support, films)
        return Episode(
            support, self._call(interface.method, task, args, kwargs, films), task.embedding
        )

    def embed_task(
        self,
        support_images: Tensor,
        support_labels: Labels,
        *args: Any,
        chunk_size: int | None = None,
        **kwargs: Any,
    ) -> Task:
        """Pass 1 and the SVM: the task of images (n, …) and labels (n,), or of (T, n, …).

        In eval mode, `chunk_size` limits the images that go through the backbone at once. Other
        arguments go to the backbone.

        Raises:
            ValueError: The labels do not match the images, a task has one class or is past the
                size limit, or the features are not finite.
        """
        interface = self.mate.interface
        leading = support_images.shape[: 1 + (support_images.ndim > interface.image_dims)]
        self.mate.embedder.check(support_labels, leading)
        self._follow_backbone()
        inputs = ((support_images, *args), kwargs)
        inputs = merge_task_axis(inputs, leading) if len(leading) == 2 else inputs
        total = leading.numel()
        if chunk_size is not None and (chunk_size < 1 or self._backbone.training):
            raise ValueError(
                "chunk_size must be positive, and needs eval mode: in training, chunks would "
                "change BatchNorm's statistics."
            )
        chunks = []
        for start in range(0, total, chunk_size or total):
            rows = slice(start, start + (chunk_size or total))
            args, kwargs = inputs if chunk_size is None else take_rows(inputs, total, rows)
            output = call_method(interface.method, args[1:], kwargs, self._backbone, args[0])
            chunks.append(pick_features(output, interface.select, len(args[0])))
        features = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
        return self._embed(features.unflatten(0, leading), support_labels)

    def embed_features(self, support_features: Tensor, support_labels: Labels) -> Task:
        """`embed_task` from unconditioned features (n, d) or (T, n, d) that you already have."""
        self._follow_backbone()
        return self._embed(support_features, support_labels)

    def _follow_backbone(self) -> None:
        if self.mate.film is not None:
            self.mate.film.follow_backbone()

    def _embed(self, support_features: Tensor, support_labels: Labels) -> Task:
        embedding = self.mate.embedder(support_features, support_labels)
        batch = self.mate.checked(embedding)
        # A host may evaluate by calling eval() on its own reference to the backbone.
        learning = self._backbone.training or self.mate.options["freeze_backbone"]
        learning = self.mate.training and (learning or torch.is_grad_enabled())
        if learning and self.mate.conditioner is not None:
            self.mate.conditioner.observe(batch)
        return Task(embedding)

    def conditioned(self, task: Task) -> nn.Module:
        """A module that stands in for the backbone, with `task` applied to every call.

        Hand it to code that you cannot edit. The backbone's other methods, such as
        `forward_features`, and its parts are conditioned too. It shares this model's weights.
        """
        return StandIn(self, task)

    def specialize(self, task: Task) -> nn.Module:
        """A copy of the backbone, of its own class, with one task folded into its norms.

        It gives the features of `net(images, task=task)` at the backbone's cost, and needs nothing
        from this library.

        Raises:
            ValueError: There are several tasks, or a norm cannot absorb FiLM.
        """
        if len(task) != 1 or self.mate.film is None:
            raise ValueError('specialize takes one task, such as task[0], and fusion="film".')
        self._follow_backbone()
        condition = self.mate.condition(task[0].embedding, next(self.mate.parameters()).device)
        return self.mate.film.specialize(self._backbone, condition[0])

    def film_penalty(self, task: Task, weight: float = 1e-6) -> Tensor:
        """The paper's FiLM regulariser over a batch of tasks, times `weight`, to add to a loss."""
        embedding = self.mate.checked(task.embedding).detach()
        if self.mate.film is None:
            return embedding.new_zeros(())
        condition = self.mate.condition(embedding, embedding.device)
        return weight * self.mate.film.generators.penalty(condition, embedding)

    def adapter_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that wrapping added: the generators' and the second norms'."""
        return self.mate.parameters()

    def save_adapter(self, path: str | PathLike[str]) -> None:
        """Write the additions and their settings as safetensors, for `load_adapter`."""
        self._follow_backbone()
        adapter_file.save(Path(path), self.mate, self._backbone)

    def summary(self) -> str:
        """A table of the conditioned layers, and the size of the adapter."""
        return summarize(self.mate, self._backbone)

    def unwrap(self) -> nn.Module:
        """The backbone that was wrapped, trainable again if wrapping froze it."""
        for name, parameter in self._backbone.named_parameters():
            if name in self.mate.frozen_names:
                parameter.requires_grad_()
        return self._backbone

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.mate.options["freeze_backbone"]:
            self._backbone.eval()
        return self

    def __getitem__(self, index: Any) -> Any:
        return cast(Any, self._backbone)[index]

    def __len__(self) -> int:
        return len(cast(Any, self._backbone))

    def __bool__(self) -> bool:
        return True

    def _films(self, task: Task, device: torch.device) -> list[Film]:
        if self.mate.film is None:
            return []
        task = task.to(device)
        return self.mate.film.generators(self.mate.condition(task.embedding, device), task.index)

    def _call(
        self,
        method: str,
        task: Task | None,
        args: tuple,
        kwargs: dict,
        films: list[Film] | None = None,
    ) -> Any:
        interface, images, args = self.mate.interface, args[0], args[1:]
        takes_images = isinstance(images, Tensor) and "." not in method
        stacked = takes_images and images.ndim == interface.image_dims + 1
        if task is not None:
            _check_rows(task, images, stacked)
        if stacked:
            leading = images.shape[:2]
            images, args, kwargs = merge_task_axis((images, args, kwargs), leading)
        call = partial(call_method, method, args, kwargs)
        if task is None:
            output = call(self._backbone, images)
        elif self.mate.film is None:
            output = self._concatenate(call(self._backbone, images), task.to(images.device), images)
        else:
            films = films or self._films(task, images.device)
            whole = method == interface.method and not args and not kwargs
            output = self.mate.film.run(self._backbone, images, films, call, whole)
        return split_task_axis(output, leading) if stacked else output

    def _concatenate(self, output: Any, task: Task, images: Tensor) -> Tensor:
        """Equation 4 of the paper."""
        features = pick_features(output, self.mate.interface.select, len(images))
        embedding = self.mate.checked(task.embedding).to(features.dtype)
        embedding = embedding if task.index is None else embedding[task.index]
        return torch.cat([features, embedding.repeat_interleave(len(images) // len(task), 0)], 1)

    def _seeded_by(self, keys: list[str]) -> bool:
        # A partial checkpoint that leaves the norms alone must not wipe a trained adapter.
        film = self.mate.film
        norms = (
            tuple(f"{p}.".lstrip(".") for site in film.sites for p in site.paths) if film else ""
        )
        own = self._backbone.state_dict().keys()
        return bool(({key for key in own if key.startswith(norms)} or own) & set(keys))

    def _seed(self) -> None:
        if self.mate.film is not None:
            self.mate.film.reset()


def call_method(method: str, args: tuple, kwargs: dict, backbone: nn.Module, images: Any) -> Any:
    """`method` may be a dotted path. A `forward` is called through its module, for the hooks."""
    target: Any = backbone
    for name in method.split("."):
        target = target if name == "forward" else getattr(target, name)
    return target(images, *args, **kwargs)


def _check_rows(task: Task, images: Tensor, stacked: bool) -> None:
    if len(task) == 1 and task.index is None:
        return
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
