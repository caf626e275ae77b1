"""From a task's embedding to the generators' input."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from .eager import run_exactly

_COMPONENTS = 4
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

    The paper's preset only projects, at random, and only very wide embeddings.
    """

    mean: Tensor
    count: Tensor
    projection: Tensor | None

    def __init__(self, feature_dim: int, paper: bool) -> None:
        super().__init__()
        self.paper = paper
        if paper:
            self.width = _PAPER_PROJECTED if feature_dim > _PAPER_WIDEST else feature_dim
            projection = (
                nn.Linear(feature_dim, self.width).weight if self.width < feature_dim else None
            )
        else:  # random, and about length-preserving, until the first task is seen
            self.width = min(_COMPONENTS, feature_dim)
            projection = nn.init.orthogonal_(torch.empty(self.width, feature_dim))
            projection *= (feature_dim / self.width) ** 0.5
            self.register_buffer("mean", torch.zeros(feature_dim))
            self.register_buffer("count", torch.tensor(0))
        self.register_buffer("projection", None if projection is None else projection.detach())

    def forward(self, embedding: Tensor) -> Tensor:
        if not self.paper:
            embedding = self._centred(embedding)
        if self.projection is None:
            return embedding
        with torch.autocast(embedding.device.type, enabled=False):
            return embedding.to(self.projection.dtype) @ self.projection.T

    def observe(self, embedding: Tensor) -> None:
        """Move the mean and the components towards those of a (T, d) batch of embeddings."""
        if not self.paper:
            run_exactly(self._observe, embedding.detach())

    def _observe(self, embedding: Tensor) -> None:
        with torch.inference_mode(False):  # a later backward pass needs the projection
            embedding = embedding.to(self.mean.dtype)
            self._store("count", self.count + 1)
            count = self.count.to(self.mean.dtype)
            rate = (1 / count).clamp(min=_MEAN_MOMENTUM)
            self._store("mean", self.mean.lerp(normalize(embedding, dim=1).mean(0), rate))
            rate = (2 / (count + 1)).clamp(min=_PROJECTION_MOMENTUM)
            self._store("projection", self._power_step(self._centred(embedding), rate))

    def _centred(self, embedding: Tensor) -> Tensor:
        centred = normalize(embedding, dim=1) - self.mean
        # The floor keeps rounding noise small when every task is the same.
        return centred / (centred.square().sum(1, keepdim=True) + 1e-4).sqrt()

    def _power_step(self, centred: Tensor, rate: Tensor) -> Tensor:
        """Subspace iteration on a running covariance, which is never formed."""
        assert self.projection is not None
        shares = self.projection.square().sum(1, keepdim=True)
        directions = normalize(self.projection, dim=1)
        seen = directions @ centred.T @ centred / len(centred) + _LEAST_SHARE * directions
        q, r = torch.linalg.qr((shares * directions).lerp(seen, rate).T)
        # The sign undoes QR's reflections, which would flip the generators' input.
        return (q * r.diagonal().abs().sqrt().copysign(r.diagonal())).T.contiguous()

    def _store(self, name: str, value: Tensor) -> None:
        """As a new tensor, because a graph may still need the old one for its backward pass."""
        if self.__dict__.get("_is_replica"):  # DataParallel keeps only what is written in place
            getattr(self, name).copy_(value)
        setattr(self, name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep statistics in float32 in a half-precision model, where steps would round away."""
        before = {} if self.paper else {"mean": self.mean, "projection": self.projection}
        super()._apply(fn, recurse)
        for name, value in before.items():
            if value is not None and (now := getattr(self, name)).element_size() < 4:
                setattr(self, name, value.to(now.device, torch.float32))
        return self
