"""The MLPs that turn a conditioning vector into each layer's scales and shifts."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from .supply import Film

_HIDDEN_DIM = 16
_SLOPE = 0.1
_LEAST_SPREAD = 1e-2


class Generators(nn.Module):
    """A two-layer MLP for each norm. None is shared, but those of equal width run as a batch."""

    def __init__(self, condition_dim: int, channels: list[int], paper: bool) -> None:
        super().__init__()
        widths = list(dict.fromkeys(channels))
        self.groups = nn.ModuleList(
            _Group(channels.count(c), condition_dim, 2 * c if paper else _HIDDEN_DIM, c, paper)
            for c in widths
        )
        self.places = [(widths.index(c), channels[:i].count(c)) for i, c in enumerate(channels)]
        if not paper:
            self.reset_to_identity()

    def forward(self, condition: Tensor, index: Tensor | None = None) -> list[Film]:
        """Each layer's scale 1 + a and shift b, (T, C) for a (T, k) condition, or one an index."""
        films = []
        for group in self.groups:
            output = group(condition) if index is None else group(condition)[:, index]
            a, b = output.chunk(2, dim=2)
            films.append(list(zip((1 + a.clamp(-1, 1)).unbind(), b.unbind(), strict=True)))
        return [films[group][member] for group, member in self.places]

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
    def reset_to_identity(self) -> None:
        for parameter in self._last_layers():
            parameter.zero_()

    def is_identity(self) -> bool:
        return not any(parameter.any() for parameter in self._last_layers())

    def _last_layers(self) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.named_parameters() if "output" in name]


class _Group(nn.Module):
    def __init__(self, layers: int, inputs: int, hidden: int, channels: int, paper: bool) -> None:
        super().__init__()
        self.paper = paper
        # The paper's are those of nn.Linear. Ours expect an input of about unit length.
        self.hidden_weight = _uniform(inputs**-0.5 if paper else 1.0, layers, inputs, hidden)
        self.hidden_bias = _uniform(inputs**-0.5, layers, 1, hidden)
        self.output_weight = _uniform(hidden**-0.5, layers, hidden, 2 * channels)
        self.output_bias = _uniform(hidden**-0.5, layers, 1, 2 * channels)

    def forward(self, condition: Tensor) -> Tensor:
        condition = condition.to(self.hidden_weight).expand(len(self.hidden_weight), -1, -1)
        with torch.autocast(condition.device.type, enabled=False):
            hidden = leaky_relu(self.hidden_bias.baddbmm(condition, self.hidden_weight), _SLOPE)
            output = self.output_bias.baddbmm(hidden, self.output_weight)
        return leaky_relu(output, _SLOPE) if self.paper else output


def _uniform(bound: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def _pairwise_l1(vectors: Tensor) -> Tensor:
    """Σ over pairs i < j of |vᵢ − vⱼ|, (L,) from (L, T, k): by sorting, not in T² operations."""
    tasks = vectors.shape[1]
    gaps = vectors.to(torch.promote_types(vectors.dtype, torch.float32)).sort(1).values.diff(dim=1)
    below = torch.arange(1, tasks, device=vectors.device)
    return (gaps.sum(2) * below * (tasks - below)).sum(1)
