"""From a task's embedding to the generators' input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from .._torch.autograd import after_backward, fills_grads, is_functional
from .._torch.precision import run_exactly
from ..presets import Preset

_PAPER_WIDEST, _PAPER_PROJECTED = 4096, 1600
_MEAN_MOMENTUM, _PROJECTION_MOMENTUM = 0.02, 0.005
PENDING = ("last", "noted", "sums")  # which format 1 has not
_LEAST_SHARE = 1e-6  # keeps a direction defined while tasks do not vary along it


class Conditioner(nn.Module):
    """Keeps the few directions in which training tasks differ most.

    Raw embeddings are mostly a mean that all tasks share, at whatever scale the features have.
    So each is scaled to unit length, centred, and scaled to unit length again. It is then projected
    on its leading principal components, each weighted by the root of its share of the variance.
    Tasks of several kinds so give a strong input. Tasks that differ only in their classes give a
    weak one, which leaves little to memorise the training classes with.

    Each backward pass notes its tasks. They move the mean and the components at the next one, if an
    optimiser has moved the generators in between. So these follow training in any mode, only.
    The paper's preset only projects, at random, and only very wide embeddings.
    """

    mean: Tensor
    count: Tensor
    last: Tensor  # a mark of the generators' weights at the last backward pass
    noted: Tensor  # how many tasks have had a backward pass under those weights
    sums: Tensor  # over those: of unit embeddings, and of the covariance times each component
    projection: Tensor | None

    def __init__(self, feature_dim: int, preset: Preset) -> None:
        super().__init__()
        self.learns = preset.components is not None
        widest = _PAPER_PROJECTED if feature_dim > _PAPER_WIDEST else feature_dim
        self.width = min(preset.components or widest, feature_dim)
        if self.learns:
            self.register_buffer("mean", torch.zeros(feature_dim))
            self.register_buffer("count", torch.tensor(0))
            for name, shape in zip(PENDING, ((), (), (1 + self.width, feature_dim)), strict=True):
                self.register_buffer(name, torch.zeros(shape))
        projects = self.learns or self.width < feature_dim
        self.register_buffer(
            "projection", torch.empty(self.width, feature_dim) if projects else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Random, and for the default about length-preserving, until the first task is seen."""
        if self.projection is None:
            return
        width, features = self.projection.shape
        if self.learns:
            start = nn.init.orthogonal_(torch.empty(width, features)) * (features / width) ** 0.5
            for statistic in self.buffers():
                statistic.zero_()
        else:
            start = nn.Linear(features, width).weight.detach()
        self.projection.copy_(start)

    def forward(self, embedding: Tensor, trained: Tensor | None = None) -> Tensor:
        """(T, k) for (T, d). A backward pass into the parameter `trained` observes these tasks."""
        if self.projection is None:
            return embedding
        embedding = embedding.to(self.projection.dtype)
        with torch.autocast(embedding.device.type, enabled=False):
            if not self.learns:
                return embedding @ self.projection.T
            # A clone, because another graph's backward pass may move it before this one's.
            condition = _centred(embedding, self.mean) @ self.projection.clone().T
        learning = trained is not None and trained.requires_grad and torch.is_grad_enabled()
        if trained is None or not learning or is_functional():
            return condition
        weights, is_own = 1 + trained.abs().sum(), isinstance(trained, nn.Parameter)
        statistics = (self.mean, self.projection, self.count, self.last, self.noted, self.sums)
        return condition + _Observing.apply(weights, is_own, embedding.detach(), *statistics)


@torch.no_grad()
def observe(embedding: Tensor, mark: Tensor, *statistics: Tensor) -> None:
    """Note a (T, d) batch. If the weights' `mark` has changed, first learn from those before it."""
    mean, projection, count, last, noted, sums = statistics
    has_moved = (mark != last) & (mark * last > 0) & sums.sum().isfinite()
    seen, averages = (count + 1).to(mean.dtype), sums / noted.clamp(min=1)
    new_mean = mean.lerp(averages[0], (1 / seen).clamp(min=_MEAN_MOMENTUM))
    rate = (2 / seen).clamp(_PROJECTION_MOMENTUM, 1)
    new_projection = run_exactly(_power_step, projection, averages[1:], rate)
    mean.copy_(torch.where(has_moved, new_mean, mean))
    # The first tasks were noted before there was a mean to centre them on.
    projection.copy_(torch.where(has_moved & (count > 0), new_projection, projection))
    count += has_moved

    centred = _centred(embedding, mean)
    spread = normalize(projection, dim=1) @ centred.T @ centred
    new = torch.cat([normalize(embedding, dim=1).sum(0, keepdim=True), spread])
    sums.copy_(torch.where(mark == last, sums, 0) + new)
    noted.copy_(noted * (mark == last) + len(embedding))
    last.copy_(mark)


def _centred(embedding: Tensor, mean: Tensor) -> Tensor:
    centred = normalize(embedding, dim=1) - mean
    # The floor keeps rounding noise small when every task is the same.
    return centred / (centred.square().sum(1, keepdim=True) + 1e-4).sqrt()


def _power_step(projection: Tensor, spread: Tensor, rate: Tensor) -> Tensor:
    """Subspace iteration on a running covariance, which is never formed."""
    shares, directions = projection.square().sum(1, keepdim=True), normalize(projection, dim=1)
    seen = spread + _LEAST_SHARE * directions
    q, r = torch.linalg.qr((shares * directions).lerp(seen, rate).T)
    # The sign undoes QR's reflections, which would flip the generators' input.
    return (q * r.diagonal().abs().sqrt().copysign(r.diagonal())).T


def _observe_later(gradient: Tensor, is_own: bool, tensors: list[Tensor]) -> Tensor:
    """`autograd.grad` counts only beside others of its kind, and never for a clone's inner loop."""
    embedding, weights, *statistics = tensors
    if fills_grads() or is_own:
        after_backward(
            partial(observe, embedding, weights if fills_grads() else -weights, *statistics)
        )
    return torch.zeros_like(gradient)


# As an operator, the compiler keeps it in the backward pass and does not look inside.
_as_operator = torch.library.custom_op("mate_plugin::observe", _observe_later, mutates_args=())
_as_operator.register_fake(lambda gradient, is_own, tensors: torch.empty_like(gradient))


class _Observing(torch.autograd.Function):
    """Zero, with a gradient of zero, which any backward pass into the `weights` has to compute."""

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, is_own: bool, embedding: Tensor, *statistics: Tensor
    ) -> Tensor:
        ctx.is_own, ctx.tensors = is_own, [embedding, weights.detach(), *statistics]
        return torch.zeros_like(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        later: Any = _as_operator if torch.compiler.is_compiling() else _observe_later
        return later(gradient, ctx.is_own, ctx.tensors), *[None] * len(ctx.tensors)
