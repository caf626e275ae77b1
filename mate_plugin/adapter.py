"""Everything that MATE adds to a backbone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from .embedding import MATEEmbedder
from .film import FiLMInjector
from .outputs import Select

_CONDITION_DIM = 16
_PAPER_WIDEST, _PAPER_PROJECTED = 4096, 1600
_MOMENTUM = 0.02


class Conditioner(nn.Module):
    """From a task's embedding to the generators' input.

    Raw embeddings are mostly a mean that all tasks share, at whatever scale the features have.
    So each is scaled to unit length, centred on a running mean, scaled to unit length again, and
    projected at random to a few coordinates, too few to memorise the training classes with.

    The paper's preset only projects, and only very wide embeddings.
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
        else:
            self.width = min(_CONDITION_DIM, feature_dim)
            projection = nn.init.orthogonal_(torch.empty(self.width, feature_dim))
            projection *= (feature_dim / self.width) ** 0.5
            self.register_buffer("mean", torch.zeros(feature_dim))
            self.register_buffer("count", torch.tensor(0))
        self.register_buffer("projection", None if projection is None else projection.detach())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the mean in float32 in a half-precision model, where its steps would round away."""
        mean = self._buffers.get("mean")
        super()._apply(fn, recurse)
        if mean is not None and self.mean.element_size() < 4:
            self.mean = mean.to(self.mean.device, torch.float32)
        return self

    @torch.no_grad()
    def observe(self, embedding: Tensor) -> None:
        """Move the mean towards a (T, d) batch of embeddings."""
        if self.paper:
            return
        self.count += 1
        rate = (1 / self.count).clamp(min=_MOMENTUM)
        step = rate * (normalize(embedding, dim=1).mean(0) - self.mean)
        if self.__dict__.get("_is_replica"):
            self.mean += step  # a new tensor would not outlive DataParallel's replica
        else:  # a compiled graph may still need the old one for its backward pass
            self.mean = self.mean + step.to(self.mean.dtype)

    def forward(self, embedding: Tensor) -> Tensor:
        if not self.paper:
            centred = normalize(embedding, dim=1) - self.mean
            # The floor keeps rounding noise small when every task is the same.
            embedding = centred / (centred.square().sum(1, keepdim=True) + 1e-4).sqrt()
        if self.projection is None:
            return embedding
        with torch.autocast(embedding.device.type, enabled=False):
            return embedding.to(self.projection.dtype) @ self.projection.T


@dataclass(frozen=True)
class Interface:
    """How the backbone is called, and what it gives."""

    image_dims: int  # of a batch without a task axis
    feature_dim: int
    method: str
    select: Select
    parameters: tuple[str, ...]  # the names of that method's arguments


class Adapter(nn.Module):
    """The embedder, and with FiLM fusion the conditioner and the injector."""

    def __init__(
        self,
        interface: Interface,
        options: dict,
        embedder: MATEEmbedder,
        conditioner: Conditioner | None,
        film: FiLMInjector | None,
    ) -> None:
        super().__init__()
        self.interface, self.options = interface, options
        self.embedder, self.conditioner, self.film = embedder, conditioner, film
        self.frozen_names: list[str] = []  # the backbone's parameters that wrapping froze

    def condition(self, embedding: Tensor, device: torch.device) -> Tensor:
        """The generators' (T, k) input for a task's embedding."""
        assert self.conditioner is not None
        return self.conditioner(self.checked(embedding).to(device))

    def checked(self, embedding: Tensor) -> Tensor:
        if embedding.ndim > 2 or embedding.shape[-1:] != (self.interface.feature_dim,):
            raise ValueError(
                f"The task's embedding has shape {tuple(embedding.shape)}, but this model was "
                f"wrapped for {self.interface.feature_dim} features. Use images of the example's "
                "size, or wrap with a select= that pools the features."
            )
        return torch.atleast_2d(embedding)
