"""A copy of a backbone for one task."""

import copy

from torch import Tensor, nn

from ..film import FiLMValues
from ..model import MATEModel
from ..task import Task


class TaskFeatures(nn.Module):
    """From images to flat features. The task is in the norms, if they can absorb it."""

    embedding: Tensor
    film: Tensor

    def __init__(self, net: MATEModel, task: Task) -> None:
        super().__init__()
        self.interface, self.extra = net.mate.interface, net.mate.options.example_kwargs or {}
        try:
            self.model = net.specialize(task)
        except ValueError:
            assert task.film is not None
            self.model, self.layers = copy.deepcopy(net), task.film.layers
            self.register_buffer("embedding", task.embedding)
            self.register_buffer("film", task.film.tensor)
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        if not isinstance(self.model, MATEModel):
            return self.interface.features((), self.extra, self.model, images)
        task = Task(self.embedding, None, FiLMValues(self.film, self.layers))
        return self.model.select_features(images, task=task, **self.extra)
