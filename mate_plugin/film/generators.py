"""The MLPs that turn a conditioning vector into each layer's scales and shifts."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from ..presets import Preset
from .values import FiLMValues

_SLOPE = 0.1
_LEAST_SPREAD = 1e-2


class Generators(nn.Module):
    """A two-layer MLP for each norm. None is shared, but those of equal width run as a batch."""

    def __init__(self, inputs: int, layers: tuple[tuple[str, int], ...], preset: Preset) -> None:
        super().__init__()
        self.layers, channels = layers, [width for _, width in layers]
        widths = list(dict.fromkeys(channels))
        self.groups = nn.ModuleList(_Group(channels.count(c), inputs, c, preset) for c in widths)
        self.places = [(widths.index(c), channels[:i].count(c)) for i, c in enumerate(channels)]
        self.reset(preset.starts_as_identity)

    @property
    def anchor(self) -> Tensor:
        """One parameter, which stands for the device, dtype and `requires_grad` of all."""
        return self.groups[0].output_bias  # type: ignore[return-value]

    def forward(self, condition: Tensor) -> FiLMValues:
        """For a (T, k) condition."""
        outputs = [group(condition).unflatten(2, (2, -1)).unbind() for group in self.groups]
        a, b = torch.cat([outputs[group][member] for group, member in self.places], 2).unbind(1)
        return FiLMValues(torch.stack([a.clamp(-1, 1), b], 1), self.layers)

    def identity(self) -> FiLMValues:
        return FiLMValues(self.anchor.new_zeros(1, 2, sum(c for _, c in self.layers)), self.layers)

    def penalty(self, condition: Tensor, embedding: Tensor) -> Tensor:
        """Mode seeking (Mao et al., CVPR 2019): the sum over layers of 1 / (r + 1e-5).

        r is the L1 distance between outputs over that between embeddings, each summed over all
        pairs of tasks. Outputs count as at least 0.01 apart an entry: nearer the identity, the
        gradient of 1/r would swamp the loss. With no two different tasks the penalty is 0.
        """
        pairs = len(condition) * (len(condition) - 1) / 2
        apart = _pairwise_l1(embedding.detach()[None].to(condition.device))
        total = apart.new_zeros(())
        for group in self.groups:
            output = group(condition)
            spread = _pairwise_l1(output).clamp(min=_LEAST_SPREAD * output.shape[2] * max(pairs, 1))
            total = total + (apart / (spread + 1e-5 * apart)).sum()
        return total

    @torch.no_grad()
    def reset(self, to_identity: bool) -> None:
        with torch.random.fork_rng([]):
            for group in self.groups:
                group.draw()  # type: ignore[operator]
        for parameter in self.last_layers() if to_identity else ():
            parameter.zero_()

    def last_layers(self) -> list[Tensor]:
        return [getattr(g, name) for g in self.groups for name in ("output_weight", "output_bias")]


class _Group(nn.Module):
    def __init__(self, layers: int, inputs: int, channels: int, preset: Preset) -> None:
        super().__init__()
        self.preset, hidden = preset, preset.hidden_width or 2 * channels
        self.hidden_weight = nn.Parameter(torch.empty(layers, inputs, hidden))
        self.hidden_bias = nn.Parameter(torch.empty(layers, 1, hidden))
        self.output_weight = nn.Parameter(torch.empty(layers, hidden, 2 * channels))
        self.output_bias = nn.Parameter(torch.empty(layers, 1, 2 * channels))

    def draw(self) -> None:
        """As nn.Linear does, except where the input is of about unit length."""
        inputs, hidden = (size**-0.5 for size in self.hidden_weight.shape[1:])
        bounds = (1.0 if self.preset.components else inputs, inputs, hidden, hidden)
        for parameter, bound in zip(self.parameters(), bounds, strict=True):
            parameter.copy_(torch.empty(parameter.shape).uniform_(-bound, bound))

    def forward(self, condition: Tensor) -> Tensor:
        condition = condition.to(self.hidden_weight).expand(len(self.hidden_weight), -1, -1)
        with torch.autocast(condition.device.type, enabled=False):
            hidden = leaky_relu(self.hidden_bias.baddbmm(condition, self.hidden_weight), _SLOPE)
            output = self.output_bias.baddbmm(hidden, self.output_weight)
        return leaky_relu(output, self.preset.output_slope)


def _pairwise_l1(vectors: Tensor) -> Tensor:
    """Σ over pairs i < j of |vᵢ − vⱼ|, (L,) from (L, T, k): by sorting, not in T² operations."""
    tasks = vectors.shape[1]
    gaps = vectors.to(torch.promote_types(vectors.dtype, torch.float32)).sort(1).values.diff(dim=1)
    below = torch.arange(1, tasks, device=vectors.device)
    return (gaps.sum(2) * below * (tasks - below)).sum(1)
