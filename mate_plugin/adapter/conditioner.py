"""From a task's embedding to the generators' input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from .._torch.autograd import after_training_pass, is_functional
from .._torch.precision import run_exactly
from ..presets import Preset

_PAPER_WIDEST, _PAPER_PROJECTED = 4096, 1600
_MEAN_MOMENTUM, _PROJECTION_MOMENTUM = 0.02, 0.005
_LEAST_SHARE = 1e-6  # keeps a direction defined while tasks do not vary along it


class Conditioner(nn.Module):
    """Keeps the few directions in which training tasks differ most.

    Raw embeddings are mostly a mean that all tasks share, at whatever scale the features have.
    So each is scaled to unit length, centred, and scaled to unit length again. It is then projected
    on its leading principal components, each weighted by the root of its share of the variance.
    Tasks of several kinds so give a strong input. Tasks that differ only in their classes give a
    weak one, which leaves little to memorise the training classes with.

    The mean and the components move at the end of a backward pass, if an optimiser has moved the
    generators since the one before. So they follow training in any mode, and nothing else.
    The paper's preset only projects, at random, and only very wide embeddings.
    """

    mean: Tensor
    count: Tensor
    last: Tensor  # a sum over the generators' weights at the last backward pass, or −1
    projection: Tensor | None

    def __init__(self, feature_dim: int, preset: Preset) -> None:
        super().__init__()
        self.learns = preset.components is not None
        widest = _PAPER_PROJECTED if feature_dim > _PAPER_WIDEST else feature_dim
        self.width = min(preset.components or widest, feature_dim)
        if self.learns:
            self.register_buffer("mean", torch.zeros(feature_dim))
            self.register_buffer("count", torch.tensor(0))
            self.register_buffer("last", torch.tensor(0.0), persistent=False)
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
            for statistic, value in ((self.mean, 0), (self.count, 0), (self.last, -1)):
                statistic.fill_(value)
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
        weights = trained.abs().sum()
        statistics = (self.mean, self.projection, self.count, self.last)
        return condition + _Observing.apply(weights, embedding.detach(), *statistics)


@torch.no_grad()
def observe(
    embedding: Tensor,
    weights: Tensor,
    mean: Tensor,
    projection: Tensor,
    count: Tensor,
    last: Tensor,
) -> None:
    """Move the statistics, in place, towards a (T, d) batch, if the `weights`' sum has changed."""
    is_training = (weights != last) & (last >= 0) & embedding.sum().isfinite()
    seen = (count + 1).to(mean.dtype)
    new_mean = mean.lerp(normalize(embedding, dim=1).mean(0), (1 / seen).clamp(min=_MEAN_MOMENTUM))
    rate = (2 / (seen + 1)).clamp(min=_PROJECTION_MOMENTUM)
    new_projection = run_exactly(_power_step, projection, _centred(embedding, new_mean), rate)
    for old, new in ((mean, new_mean), (projection, new_projection), (count, count + 1)):
        old.copy_(torch.where(is_training, new, old))
    last.copy_(weights)


def _centred(embedding: Tensor, mean: Tensor) -> Tensor:
    centred = normalize(embedding, dim=1) - mean
    # The floor keeps rounding noise small when every task is the same.
    return centred / (centred.square().sum(1, keepdim=True) + 1e-4).sqrt()


def _power_step(projection: Tensor, centred: Tensor, rate: Tensor) -> Tensor:
    """Subspace iteration on a running covariance, which is never formed."""
    shares, directions = projection.square().sum(1, keepdim=True), normalize(projection, dim=1)
    seen = directions @ centred.T @ centred / len(centred) + _LEAST_SHARE * directions
    q, r = torch.linalg.qr((shares * directions).lerp(seen, rate).T)
    # The sign undoes QR's reflections, which would flip the generators' input.
    return (q * r.diagonal().abs().sqrt().copysign(r.diagonal())).T


def _observe_later(gradient: Tensor, tensors: list[Tensor]) -> Tensor:
    after_training_pass(partial(observe, *tensors))
    return torch.zeros_like(gradient)


# As an operator, the compiler keeps it in the backward pass and does not look inside.
_as_operator = torch.library.custom_op("mate_plugin::observe", _observe_later, mutates_args=())
_as_operator.register_fake(lambda gradient, tensors: torch.empty_like(gradient))


class _Observing(torch.autograd.Function):
    """Zero, with a gradient of zero, which any backward pass into the `weights` has to compute."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, embedding: Tensor, *statistics: Tensor) -> Tensor:
        ctx.tensors = [embedding, weights.detach(), *statistics]
        return torch.zeros_like(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        later: Any = _as_operator if torch.compiler.is_compiling() else _observe_later
        return later(gradient, ctx.tensors), *[None] * (len(ctx.tensors) - 1)
