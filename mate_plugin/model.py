"""The wrapped model."""

from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from os import PathLike
from pathlib import Path
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from ._torch.copies import CopiedTree, layer_at, with_forward
from ._torch.overlay import Overlay, is_replica
from ._torch.trees import leaves_in, tensors_in
from .adapter import Adapter, file
from .adapter.interface import call_method, merge_task_axis, split_task_axis, take_rows
from .augment import Augment
from .conditioned import ConditionedModel
from .film import FiLMValues
from .refine import CHUNK_SIZE, Refining
from .support import Labels
from .task import Episode, Task, check_rows

_NOT_IMAGES = (str, PathLike, int, float, type(None), torch.dtype, torch.device)


class _Omitted(Enum):
    TASK = "no task was passed"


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

    def __init__(self, backbone: nn.Module, adapter: Adapter) -> None:
        super().__init__(backbone)
        self.mate = adapter
        self.register_load_state_dict_pre_hook(_before_loading)
        if adapter.options.freeze_backbone:
            self.requires_grad_().train(self.training)

    def forward(
        self,
        *args: Any,
        task: Task | _Omitted | None = _Omitted.TASK,
        support_images: Tensor | None = None,
        support_labels: Labels | None = None,
        support_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """The backbone's output: as it was, conditioned on a task, or for a whole episode.

        `net(images, task=task)` is pass 2, and `net(images, task=None)` is the backbone as it was.
        `net(query_images, support_images=…, support_labels=…)` runs both passes and returns an
        `Episode`; use that form under DataParallel and DistributedDataParallel. Other arguments
        go to the backbone; for the support set, `support_kwargs` overrides them.

        Raises:
            TypeError: No task was passed, and the adapter is trained.
            ValueError: The rows do not match the tasks.
        """
        interface = self.mate.interface
        if not isinstance(task, Task | _Omitted | None):
            if "task" not in interface.parameters:
                raise TypeError(f"task must come from embed_task, got {type(task).__name__}.")
            kwargs["task"], task = task, _Omitted.TASK
        args = self._images_first(args, kwargs)
        if not args or any(isinstance(value, Task) for value in args):
            raise TypeError("Pass the images first, and a task by name: net(images, task=task).")
        if support_images is None and support_labels is None:
            return self._call(interface.method, task, args, kwargs)
        if support_images is None or support_labels is None or isinstance(task, Task):
            raise ValueError("An episode takes support_images and support_labels, and no task.")
        if is_replica(self) and support_images.ndim == interface.image_dims:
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
        values = self.mate.values(task) if self.mate.film else None
        support = self._call(interface.method, task, *for_support, values)
        return Episode(
            support, self._call(interface.method, task, args, kwargs, values), task.embedding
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
        classes, backbone = self.mate.embedder.classes(support_labels, leading), self._backbone()
        inputs = ((support_images, *args), kwargs)
        inputs = merge_task_axis(inputs, leading) if len(leading) == 2 else inputs
        total = leading.numel()
        if chunk_size is not None and (chunk_size < 1 or backbone.training):
            raise ValueError(
                "chunk_size must be positive, and needs eval mode: in training, chunks would "
                "change BatchNorm's statistics."
            )
        chunks = []
        for start in range(0, total, chunk_size or total):
            rows = slice(start, start + (chunk_size or total))
            args, kwargs = inputs if chunk_size is None else take_rows(inputs, total, rows)
            chunks.append(interface.features(args[1:], kwargs, backbone, args[0]))
        features = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
        return self.embed_features(features.unflatten(0, leading), classes)

    def embed_features(self, support_features: Tensor, support_labels: Labels) -> Task:
        """`embed_task` from unconditioned features (n, d) or (T, n, d) that you already have."""
        embedding = self.mate.embed(support_features, support_labels)
        self.mate.checked(embedding)
        return Task(embedding)

    def refine(
        self,
        task: Task,
        support_images: Tensor,
        support_labels: Labels,
        *args: Any,
        steps: int | None = None,
        augment: Augment = "auto",
        chunk_size: int = CHUNK_SIZE,
        progress: bool = False,
        **kwargs: Any,
    ) -> Task:
        """A new task whose FiLM values widen the SVM's margin on this support set.

        This is our extension, and not in the paper. It needs no trained adapter, changes nothing in
        the model, and gives the same task for the same inputs. It runs the backbone as in eval
        mode, so use the result in eval mode too. Other arguments go to the backbone.

        Args:
            task: From `embed_task`, on the same support set or batch of them.
            support_images: (n, …) or (T, n, …).
            support_labels: (n,) or (T, n).
            steps: The default is 24, and more for a support set of several chunks.
            augment: A function of a batch of one image, or `None`. `"auto"` shifts, zooms and
                turns (C, H, W) images, and shrinks large ones. It leaves other inputs as they are.
            chunk_size: The most images in one step, which bounds the memory.
            progress: Count the steps on stderr.

        Raises:
            ValueError: The task, images and labels do not match, or a step is not finite.
        """
        inputs = (support_images, *args), kwargs
        options = Refining(steps, augment, chunk_size, progress)
        return options.refined(self.mate, self.unwrap(), task, inputs, support_labels)

    def select_features(
        self, images: Tensor, *args: Any, task: Task | None, **kwargs: Any
    ) -> Tensor:
        """The flat features that `select=` picks, where a call returns the whole output."""
        return self._call(None, task, (images, *args), kwargs)

    def conditioned(self, task: Task) -> nn.Module:
        """A module that stands in for the backbone, with `task` applied to every call.

        Hand it to code that you cannot edit. The backbone's other methods, such as
        `forward_features`, and its parts are conditioned too. It shares this model's weights.
        """
        return ConditionedModel(self, task)

    def specialize(self, task: Task) -> nn.Module:
        """A copy of the backbone, of its own class and in eval mode, with one task in its norms.

        It gives the features of `net(images, task=task)` at the backbone's cost, and needs nothing
        from this library.

        Raises:
            ValueError: There are several tasks, or a norm cannot absorb FiLM.
        """
        if len(task) != 1 or self.mate.film is None:
            raise ValueError('specialize takes one task, such as task[0], and fusion="film".')
        return self.mate.film.specialize(self.unwrap(), self.mate.values(task))

    def film_penalty(self, task: Task, weight: float = 1e-6) -> Tensor:
        """The paper's FiLM regulariser over a batch of tasks, times `weight`, to add to a loss."""
        return weight * self.mate.penalty(task)

    def adapter_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that wrapping added: the generators' and the second norms'."""
        return self.mate.parameters()

    def reset_adapter(self) -> None:
        """Forget what the adapter has learned, so that it changes nothing again."""
        with torch.random.fork_rng([]):
            self.mate.reset_parameters()

    def save_adapter(self, path: str | PathLike[str], with_backbone: bool | None = None) -> None:
        """Write the additions and their settings as safetensors, for `load_adapter`.

        By default the backbone's weights go in too if they have changed since wrapping.
        """
        file.save(Path(path), self.mate, self.unwrap(), with_backbone)

    def summary(self) -> str:
        """A table of the conditioned layers, and the size of the adapter."""
        return self.mate.summary(self.unwrap())

    def unwrap(self) -> nn.Module:
        """The backbone that was wrapped. If it is frozen, it stays so."""
        return self._as_base()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._backbone()
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        super().requires_grad_(requires_grad)
        if self.mate.options.freeze_backbone:
            self.unwrap().requires_grad_(False)
        return self

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if not isinstance(value, MethodType) or not isinstance(value.__self__, nn.Module):
            return value
        return self._save_pretrained if name == "save_pretrained" else partial(self._method, name)

    def __getitem__(self, index: Any) -> Any:
        return self._as_base()[index]

    def __len__(self) -> int:
        return len(self._as_base())

    def __bool__(self) -> bool:
        return True

    def _method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Another method of the backbone. On images, it takes a task as `forward` does."""
        if isinstance(kwargs.get("task", _Omitted.TASK), Task | None):
            return self._call(name, kwargs.pop("task"), args, kwargs)
        if not all(isinstance(v, _NOT_IMAGES) or callable(v) for v in leaves_in((args, kwargs))):
            return self._call(name, _Omitted.TASK, args, kwargs)
        return getattr(self.unwrap(), name)(*args, **kwargs)

    def _save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        self.save_adapter(Path(save_directory, file.NAME_IN_A_FOLDER), with_backbone=False)
        return self._as_base().save_pretrained(save_directory, *args, **kwargs)

    def _backbone(self) -> nn.Module:
        """Ready for a call. A frozen one is in eval mode, whatever has been set on its parts."""
        backbone = self.unwrap()
        if self.mate.options.freeze_backbone and any(m.training for m in backbone.modules()):
            backbone.eval()
        return backbone

    def _images_first(self, args: tuple, kwargs: dict) -> tuple:
        names = self.mate.interface.parameters
        return (kwargs.pop(names[0]),) if not args and names and names[0] in kwargs else args

    def _call(
        self,
        method: str | None,
        task: Task | _Omitted | None,
        args: tuple,
        kwargs: dict,
        values: FiLMValues | None = None,
    ) -> Any:
        """The one way into the backbone. With no `method`, it gives the selected features."""
        interface, film, backbone = self.mate.interface, self.mate.film, self._backbone()
        is_main = method in (None, interface.method)
        args = self._images_first(args, kwargs) if is_main else args
        images = args[0] if args else None
        takes_images = isinstance(images, Tensor) and "." not in (method or "")
        stacked = takes_images and args[0].ndim == interface.image_dims + 1
        if isinstance(task, Task):
            check_rows(task, images, stacked)
        if stacked:
            leading = args[0].shape[:2]
            args, kwargs = merge_task_axis((args, kwargs), leading)
            images = args[0]
        concatenates = film is None and is_main and isinstance(task, Task)

        def run(backbone: nn.Module, images: Any) -> Any:
            if method is None or concatenates:
                return interface.features(args[1:], kwargs, backbone, images)
            return call_method(method, args[1:], kwargs, backbone, *[images][: len(args)])

        if task is _Omitted.TASK and self.mate.changes_the_answer():
            output = self._without_a_task(run, images, is_main)
        elif isinstance(task, Task) and film is not None:
            every_layer = is_main and len(args) == 1 and not kwargs
            values = values or self.mate.values(task)
            output = film(backbone, images, values, run=run, every_layer=every_layer)
        else:
            output = run(backbone, images)
        if concatenates and isinstance(task, Task):  # equation 4 of the paper
            task = task.to(output.device)
            embedding = self.mate.checked(task.embedding).to(output.dtype)
            embedding = embedding if task.index is None else embedding[task.index]
            output = torch.cat(
                [output, embedding.repeat_interleave(len(output) // len(task), 0)], 1
            )
        return split_task_axis(output, leading) if stacked else output

    def _without_a_task(self, run: Callable[..., Any], images: Any, is_main: bool) -> Any:
        """Fine for a method that reaches no conditioned layer."""
        if is_main:
            _forgotten()
        backbone, sites = self.unwrap(), self.mate.film.sites if self.mate.film else []
        traps = {p: with_forward(layer_at(backbone, p), _forgotten) for s in sites for p in s.paths}
        tree = CopiedTree(backbone, traps)
        output = run(tree.root, images)
        tree.write_back()
        return output


def _forgotten(*args: Any, **kwargs: Any) -> None:
    raise TypeError(
        "This call has no task, so it would leave out MATE, which now changes the answer. Pass "
        "task=net.embed_task(…), or task=None for the backbone as it was. For code that you cannot "
        "edit, hand over net.conditioned(task) or net.unwrap()."
    )


def _before_loading(net: MATEModel, state: dict[str, Any], prefix: str, *_: Any) -> None:
    net.mate.fill_in(state, f"{prefix}mate.")
