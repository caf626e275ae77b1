"""From features to logits. The constants were fitted on the domains that chose refinement's."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._torch.precision import at_least_float32
from ..heads import R2D2Head
from ..support import rows_by_class

_RIDGE, _MOST_FOLDS = 0.3, 10
_BIAS = 0.2  # times a class's share: the centre lies inside a large class, which lowers its scores


class Readout(nn.Module):
    """Ridge regression on centred features of unit length.

    `held_out` counts right answers and images tried. The more were right, the surer the logits.
    """

    centre: Tensor
    bias: Tensor

    def __init__(self, support: Tensor, ranks: Tensor, held_out: tuple[int, int] = (0, 0)) -> None:
        super().__init__()
        support = support.to(at_least_float32(support.dtype))
        self.register_buffer("centre", F.normalize(support).mean(0))
        self.ridge = R2D2Head(_RIDGE).fit(self._centred(support), ranks)
        counts, (right, tried) = ranks.bincount().to(support), held_out
        sharpness = (2 + 3 * math.log(len(counts))) * (0.65 + 0.6 * (right + 1) / (tried + 2))
        self.ridge.scale.fill_(sharpness)
        self.register_buffer("bias", sharpness * _BIAS * (counts - counts.mean()) / len(ranks))

    def forward(self, features: Tensor) -> Tensor:
        return self.ridge(self._centred(features)) + self.bias

    def _centred(self, features: Tensor) -> Tensor:
        return F.normalize(F.normalize(features.to(self.centre.dtype)) - self.centre)


def cross_validated(features: Tensor, ranks: Tensor) -> tuple[int, int]:
    """Right answers, and images tried. Every fold leaves each class an image."""
    folds = torch.full_like(ranks, -1)
    for rows in rows_by_class(ranks):
        if len(rows) > 1:
            folds[rows] = torch.arange(len(rows)) * min(len(rows), _MOST_FOLDS) // len(rows)
    right = 0
    for fold in range(int(folds.max()) + 1):
        out = folds == fold
        found = Readout(features[~out], ranks[~out])(features[out]).argmax(1).cpu()
        right += int((found == ranks[out]).sum())
    return right, int((folds >= 0).sum())
