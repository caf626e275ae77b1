"""Refinement, our extension: a few steps on a task's FiLM values that widen its SVM's margin.

The margin is 1/‖ω‖. Equation 3 of the paper is the derivative of ‖ω‖² by the features, and here it
is carried back through the backbone. docs/refinement.md gives the reason for each constant.
"""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from . import svm
from ._torch.copies import at_rest
from ._torch.precision import at_least_float32, fast_precision, run_eagerly, run_exactly
from ._torch.trees import map_tensors, tensors_in
from .adapter import Adapter
from .adapter.interface import take_rows
from .augment import Augment, View, are_images, jiggle, smaller, view_for
from .film import FiLMValues
from .support import Labels, rows_by_class
from .task import Task

STEPS, CHUNK_SIZE = 24, 32
_RATE, _WARM_UP, _BETAS, _DECAY = 0.06, 3, (0.5, 0.99), 1.0
_DEPTH = 3.0  # the last layer's steps are e to this power times the first's
_TRIAL, _USUAL_DISTANCE = 0.01, 0.45  # a trial step, and how far it may move unit features
_LARGE = 200  # pixels on the shorter side, from which the steps use smaller images
_ANCHOR = 1.5
_AVERAGED = 0.6  # the share of the steps whose values are averaged
_LENGTH, _C, _EPSILON = 10.0, 0.1, 1.0  # of the SVM's features, and its settings
_FEWEST_VIEWS = 15  # in one step
_SHOTS, _VARIETY = 4, 0.3  # in the steps on a large support set
_LEAST_SPREAD_IN_BFLOAT16 = 0.01
_TIGHT = 0.45  # variance within the classes over all variance: below it, little is left to gain


@dataclass(frozen=True)
class Refining:
    """The options of `MATEModel.refine`."""

    steps: int | None
    augment: Augment
    chunk_size: int
    progress: bool

    def refined(
        self, adapter: Adapter, backbone: nn.Module, task: Task, inputs: tuple, labels: Labels
    ) -> Task:
        if (self.steps or 0) < 0 or self.chunk_size < 4:
            raise ValueError("steps must be 0 or more, and chunk_size 4 or more.")
        if adapter.film is None or not isinstance(task, Task):
            raise ValueError('refine takes a task from embed_task first, and needs fusion="film".')
        images = inputs[0][0]
        leading = images.shape[: 1 + (images.ndim > adapter.interface.image_dims)]
        ranks = adapter.embedder.classes(labels, leading).ranks
        if len(task) != len(ranks):
            raise ValueError(f"There are {len(task)} tasks for {len(ranks)} support sets.")
        usual = round(STEPS * math.sqrt(max(1, leading[-1] / self.chunk_size)))
        steps = usual if self.steps is None else self.steps
        count = _counter(steps * len(task)) if self.progress else lambda: None
        task = task if task.index is None else task.picked(task.index)
        run = partial(run_eagerly, self._one, adapter, backbone, steps, count)
        devices = [images.device] if images.is_cuda else []
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices):
            inputs = map_tensors(Tensor.detach, inputs)
            each = (
                [inputs]
                if len(leading) == 1
                else [_task_of(inputs, leading, t) for t in range(len(task))]
            )
            changes = [run(task[t], each[t], torch.tensor(ranks[t])) for t in range(len(task))]
        film = FiLMValues(torch.cat(changes), adapter.film.generators.layers)
        return Task(task.embedding, None, film if task.film is None else film + task.film).detach()

    def _one(
        self,
        adapter: Adapter,
        backbone: nn.Module,
        steps: int,
        count: Callable[[], object],
        task: Task,
        inputs: tuple,
        labels: Tensor,
    ) -> Tensor:
        with torch.no_grad():
            start = adapter.values(task)
        view = view_for(self.augment, inputs[0][0])
        return _Search(adapter, backbone, start, inputs, labels, view, self.chunk_size).run(
            steps, count
        )


def _task_of(inputs: tuple, leading: torch.Size, number: int) -> tuple:
    return map_tensors(lambda t: t[number] if t.shape[:2] == leading else t, inputs)


def _counter(total: int) -> Callable[[], None]:
    done = iter(range(1, total + 1))

    def count() -> None:
        step = next(done)
        print(
            f"\rRefining: step {step} of {total}",
            end="\n" * (step == total),
            file=sys.stderr,
            flush=True,
        )

    return count


@dataclass
class _Search:
    """The steps for one task."""

    adapter: Adapter
    backbone: nn.Module
    start: FiLMValues
    inputs: tuple[tuple, dict]  # the backbone's arguments, of which the first is the images
    labels: Tensor  # from 0, on the CPU
    view: View | None
    chunk_size: int
    generator: Generator = field(default_factory=lambda: Generator().manual_seed(0))

    def __post_init__(self) -> None:
        assert self.adapter.film is not None
        self.film, self.backbone = at_rest(self.adapter.film), at_rest(self.backbone)
        self.is_fast = are_images(self.inputs[0][0])
        self.shrinks = self._can_shrink()

    def run(self, steps: int, after_step: Callable[[], object]) -> Tensor:
        """What to add to the values at the start."""
        units = self._units()
        position, average = torch.zeros_like(units, requires_grad=True), torch.zeros_like(units)
        if not steps:
            return average
        before = self._all_features()
        if self.is_fast and before.var(0).sum() < _LEAST_SPREAD_IN_BFLOAT16:
            self.is_fast = False
            before = self._all_features()
        optimizer = torch.optim.AdamW([position], _RATE, _BETAS, 1e-12, _DECAY)
        first_averaged, rate = int((1 - _AVERAGED) * steps), _RATE
        for step, rows in zip(range(steps), self._batches(before), strict=False):
            inputs = self._inputs(rows, self.view)
            features = _centred(self._features(inputs, units * position))
            drift = _squared_distance(features, _centred(before[rows]))
            loss = run_exactly(_log_squared_weights, features, self.labels[rows]) + _ANCHOR * drift
            if not loss.requires_grad:
                raise ValueError("The selected features come before every conditioned layer.")
            optimizer.zero_grad()
            loss.backward()
            assert position.grad is not None
            _require_finite(position.grad)
            if step == 0:
                rate = self._safe_rate(inputs, features, -units * position.grad.sign())
            optimizer.param_groups[0]["lr"] = rate * min(1, (step + 1) / _WARM_UP)
            optimizer.step()
            if step >= first_averaged:
                average += position.detach() / (steps - first_averaged)
            after_step()
        return _reach(before, self.labels) * _room(before, self.labels) * units * average

    @torch.no_grad()
    def _safe_rate(self, inputs: tuple, features: Tensor, direction: Tensor) -> float:
        """Lower where a trial step moves the features far, as it does in a deep backbone."""
        moved = _centred(self._features(inputs, _TRIAL * direction))
        distance = float(_squared_distance(moved, features).sqrt())
        return _RATE * _USUAL_DISTANCE / max(distance, _USUAL_DISTANCE)

    @torch.no_grad()
    def _can_shrink(self) -> bool:
        """Whether the images are large, and smaller ones give as many features."""
        (images, *args), kwargs = self.inputs
        if self.view is not jiggle or min(images.shape[2:]) < _LARGE or tensors_in((args, kwargs)):
            return False
        try:
            features = self._features(((smaller(images[:1]), *args), kwargs), 0)
        except Exception:  # each backbone refuses a size in its own way
            return False
        return features.shape[1] == self.adapter.interface.feature_dim

    @torch.no_grad()
    def _all_features(self) -> Tensor:
        chunks = torch.arange(len(self.labels)).split(self.chunk_size)
        return torch.cat([self._features(self._inputs(rows, None), 0) for rows in chunks])

    def _inputs(self, rows: Tensor, view: View | None) -> tuple:
        (images, *args), kwargs = take_rows(self.inputs, len(self.labels), rows)
        images = smaller(images) if self.shrinks else images
        return (images if view is None else view(images, self.generator), *args), kwargs

    def _features(self, inputs: tuple, change: Tensor | int) -> Tensor:
        """Of unit length, with `change` added to the FiLM values."""
        (images, *args), kwargs = inputs
        values = replace(self.start, tensor=self.start.tensor + change)
        run = partial(self.adapter.interface.features, tuple(args), kwargs)
        with fast_precision(images, self.is_fast):
            features = self.film(
                self.backbone, images, values, run=run, every_layer=not (args or kwargs)
            )
        _require_finite(features)
        return F.normalize(features.to(at_least_float32(features.dtype)))

    def _units(self) -> Tensor:
        """The size of a step in each value. An early layer's changes grow on their way."""
        sizes = self.film.output_sizes(self.backbone)
        depths = torch.linspace(-0.5, 0.5, len(sizes)) * (len(sizes) > 1)
        each = zip((_DEPTH * depths).exp().tolist(), sizes, strict=True)
        units = torch.cat([rate * torch.stack([torch.ones_like(s), s]) for rate, s in each], 1)
        return units[None].to(self.start.tensor)

    def _batches(self, before: Tensor) -> Iterator[Tensor]:
        """The rows of each step, as many of each class: of all, or of a few similar ones."""
        count, size = len(self.labels), self.chunk_size
        members = rows_by_class(self.labels)
        most, shuffled = max(map(len, members)), partial(torch.randperm, generator=self.generator)

        def draw(rows: Tensor, shots: int) -> Tensor:
            return rows[shuffled(len(rows))[torch.arange(shots) % len(rows)]]

        while count <= size:
            views = min(math.ceil(_FEWEST_VIEWS / count), size // count) if self.view else 1
            if most * len(members) == count:
                yield torch.arange(count).repeat(views)
            else:
                yield torch.cat([draw(rows, views * count // len(members)) for rows in members])
        before = before.cpu()
        means = _centred(torch.stack([before[rows].mean(0) for rows in members]))
        shots = min(size // 2, max(_SHOTS, size // len(members)), most)
        while True:
            for centre in shuffled(len(members)):
                chance = _VARIETY * torch.randn(len(members), generator=self.generator)
                nearest = (means @ means[centre] + chance).argsort(descending=True)[:size]
                yield torch.cat([draw(members[c], shots) for c in nearest])[:size]


def _centred(features: Tensor) -> Tensor:
    """So that neither the features' scale nor what all images share can matter."""
    return F.normalize(features - features.mean(0), eps=1e-6)


def _squared_distance(features: Tensor, others: Tensor) -> Tensor:
    return (features - others).square().sum(1).mean()


def _log_squared_weights(features: Tensor, labels: Tensor) -> Tensor:
    """log ‖ω‖²."""
    targets = F.one_hot(labels.unique(return_inverse=True)[1]).T.to(features, non_blocking=True)
    weights = svm.svm_weights(_LENGTH * features[None], targets[None], _C, _EPSILON)
    return (weights.square().sum() + 1e-12).log().to(features.dtype)


def _reach(features: Tensor, labels: Tensor) -> float:
    """How much of the way to go: all where the backbone sees the images as alike. Else a third,
    which grows to 0.6 as the smallest class grows to five images."""
    spread = float(features.var(0).sum())  # one minus the mean cosine between two images
    shots = min(5, *map(len, rows_by_class(labels)))
    return min(1.0, max(1.5 - 1.67 * spread, 0.12 * shots, 1 / 3))


def _room(features: Tensor, labels: Tensor) -> float:
    """1, but small where each class is already a tight cluster, and a large change does harm."""
    members, features = rows_by_class(labels), _centred(features).cpu()
    if len(members) == len(labels):
        return 1.0
    squares = sum((features[rows] - features[rows].mean(0)).square().sum() for rows in members)
    within = squares / (len(labels) - len(members))
    share = float(within / (features.var(0).sum() + 1e-12))
    return min(1.0, max(0.05, (share / _TIGHT) ** 4))


def _require_finite(tensor: Tensor) -> None:
    if not tensor.isfinite().all():
        raise ValueError(
            "Refinement met features or gradients that are not finite. Check the images and the "
            "augmentation, and use a float32 backbone in place of a float16 one."
        )
