"""Everything that MATE adds to a backbone."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .conditioner import Conditioner
from .embedding import MATEEmbedder
from .film import FiLMInjector
from .outputs import Select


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
