"""Images and labels, in the forms that scikit-learn's users bring."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Images = Tensor | np.ndarray


def as_tensor(images: Images) -> Tensor:
    if not isinstance(images, Tensor | np.ndarray):
        raise TypeError(
            f"The images must be one tensor or array, got {type(images).__name__}. Preprocess "
            "them as the backbone expects, and stack them."
        )
    return images.detach() if isinstance(images, Tensor) else torch.from_numpy(images.copy())


def a_weight(model: nn.Module) -> Tensor:
    """It stands for the model's device and precision."""
    tensors = chain(model.parameters(), model.buffers(), [torch.zeros(())])
    return next(tensor for tensor in tensors if tensor.is_floating_point())


def suited_to(model: nn.Module, images: Tensor) -> Tensor:
    weight = a_weight(model)
    return images.to(weight if images.is_floating_point() else weight.device)


def plain_labels(labels: Any) -> list[Any]:
    """Python's own strings, or else its own whole numbers."""
    given = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    values = [v.tolist() if hasattr(v, "tolist") else getattr(v, "value", v) for v in given]
    are_text = bool(values) and isinstance(values[0], str)
    for row, value in enumerate(values):
        is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
        if not (isinstance(value, str) if are_text else is_whole):
            raise ValueError(
                f"Label {row} is {value!r}. The labels must all be strings, or all whole numbers."
            )
    return values
