"""FiLM (Perez et al., AAAI 2018): x·(1 + a) + b, with one a and one b for each channel."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.precision import at_least_float32
from .site import Site


class LayerValues(NamedTuple):
    """One layer's scale 1 + a and shift b, each (T, C) for T tasks."""

    scale: Tensor
    shift: Tensor

    def apply(self, x: Tensor, site: Site, images: int, in_place: bool = False) -> Tensor:
        """FiLM on a norm's output, whose `images` are T equal chunks."""
        scale, shift = self
        tasks, axis, shape = len(scale), site.row_axis, [1] * x.ndim
        shape[site.channel_axis] = site.channels
        if tasks > 1:
            if site.channel_axis % x.ndim < axis:
                scale, shift = scale.T, shift.T
            together = site.row_order == "together"
            x = x.unflatten(axis, (1, tasks, -1) if together else (-1, tasks, images // tasks))
            shape[axis : axis + 1] = (1, tasks, 1)
        # In the values' precision: bfloat16 would round most scales to 1.
        scale, shift = scale.reshape(shape), shift.reshape(shape)
        operation = partial(torch.addcmul, shift) if site.has_shift else torch.mul
        y = operation(x, scale, out=x if in_place else None).to(x.dtype)
        return y.flatten(axis, axis + 2) if tasks > 1 else y

    def fold(self, norm: Any, site: Site) -> dict[str, Tensor]:
        """The weights and biases, one of each for each task, that make `norm` apply FiLM itself."""
        scale, shift = self
        weight, bias = getattr(norm, "weight", None), getattr(norm, "bias", None)
        if weight is None:
            weight = scale.new_ones(getattr(norm, "normalized_shape", site.channels))
        if weight.ndim > 1:
            per_channel = weight.numel() == site.channels
            shape = weight.shape if per_channel else (-1, *[1] * (-1 - site.channel_axis))
            scale, shift = (part.view(len(part), *shape) for part in self)
        folded = {"weight": weight * scale}
        if site.has_shift:
            bias = torch.zeros_like(weight) if bias is None else bias
            folded["bias"] = torch.addcmul(shift, bias, scale)
        return folded


@dataclass(frozen=True, eq=False)
class FiLMValues:
    """The a and b of every conditioned layer, for each of T tasks.

    Attributes:
        tensor: (T, 2, channels of all layers): a and then b, with the layers side by side.
        layers: Each layer's path and its number of channels.

    Examples:
        >>> values = FiLMValues(torch.zeros(3, 2, 24), (("bn1", 8), ("bn2", 16)))
        >>> values[:1].by_layer()[1].scale.shape
        torch.Size([1, 16])
    """

    tensor: Tensor
    layers: tuple[tuple[str, int], ...]

    def __getitem__(self, tasks: slice | Tensor) -> "FiLMValues":
        return replace(self, tensor=self.tensor[tasks])

    def __add__(self, other: "FiLMValues") -> "FiLMValues":
        other.require_layers(self.layers)
        return replace(self, tensor=self.tensor + other.tensor.to(self.tensor))

    def by_layer(self) -> list[LayerValues]:
        widths = [channels for _, channels in self.layers]
        a, b = self.tensor.to(at_least_float32(self.tensor.dtype)).unbind(1)
        return list(map(LayerValues, (1 + a).split(widths, 1), b.split(widths, 1)))

    def require_layers(self, layers: tuple[tuple[str, int], ...]) -> None:
        if self.layers != layers:
            odd = min(set(self.layers) ^ set(layers), default=layers[0])
            raise ValueError(
                f"The task's FiLM values are for other layers than this model's: they differ in "
                f"{odd[0]!r}, of {odd[1]} channels. Make the task with this model."
            )


torch.serialization.add_safe_globals([FiLMValues])
torch.export.register_dataclass(FiLMValues, serialized_type_name="mate_plugin.FiLMValues")
