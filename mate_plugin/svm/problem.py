"""The dual problem, and the precision that it needs.

Minimise ½ tr(A (K + εI) Aᵀ) − ⟨Y, A⟩ subject to A ≤ C·Y and each image's entries summing to 0,
where K = XXᵀ.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..support import require_finite

MAX_IMAGES = 16_384
MAX_IMAGES_TIMES_CLASSES = 2**25

# Squared feature lengths, in units of ε, up to which rounding K leaves ε meaningful.
_FLOAT32_RANGE = 1e5
_FLOAT64_RANGE = 1e11


def check_size(n_images: int, n_classes: int) -> None:
    """Refuse a task that would take many gigabytes, before any of them is allocated."""
    if n_images > MAX_IMAGES or n_images * n_classes > MAX_IMAGES_TIMES_CLASSES:
        raise ValueError(
            f"A task of {n_images:,} support images in {n_classes:,} classes is past the limit of "
            f"{MAX_IMAGES:,} images and {MAX_IMAGES_TIMES_CLASSES:,} images × classes. "
            "Use a sample of the support set."
        )


@dataclass
class Problem:
    features: Tensor  # X (T, n, d), in the precision that products with it need
    stored: Tensor | None  # K + εI (T, n, n), float64 like the rest, unless X is much smaller
    diagonal: Tensor  # of K + εI (T, 1, n)
    ridge: Tensor  # ε (T, 1, 1)
    curvature: Tensor  # the largest entry of K + εI (T, 1, 1)
    targets: Tensor  # Y (T, m, n)
    upper: Tensor  # C·Y

    @classmethod
    def build(cls, features: Tensor, targets: Tensor, C: float, epsilon: float) -> Problem:
        """Form the Hessian: from a float32 product where that is accurate enough."""
        features = features.float() if _float32_will_do(features) else features.double()
        gram, squares = _gram(features)
        longest = squares.max().item()
        if features.dtype == torch.float32 and not longest <= _FLOAT32_RANGE * epsilon:
            return cls.build(features.double(), targets, C, epsilon)
        if not math.isfinite(longest):
            require_finite(features, "support features")
            raise ValueError("The support features overflow float64 when squared. Rescale them.")
        largest = squares.amax(2, keepdim=True)
        ridge = (largest / _FLOAT64_RANGE).clamp(min=epsilon)
        diagonal, targets = squares + ridge, targets.double()
        if gram is not None:
            gram.diagonal(dim1=1, dim2=2).add_(ridge[:, 0])
        return cls(features, gram, diagonal, ridge, largest + ridge, targets, C * targets)

    @property
    def hessian(self) -> Tensor:
        if self.stored is not None:
            return self.stored
        ridge = self.ridge.expand_as(self.diagonal)[:, 0].diag_embed()
        return ridge.baddbmm(self.features, self.features.mT)

    def times(self, dual: Tensor) -> Tensor:
        """`dual` times the Hessian."""
        if self.stored is not None:
            return dual.bmm(self.stored)
        return torch.baddbmm(self.ridge * dual, dual.bmm(self.features), self.features.mT)

    def select(self, tasks: Tensor) -> Problem:
        parts: list = [part if part is None else part[tasks] for part in vars(self).values()]
        return Problem(*parts)


def _is_narrow(features: Tensor) -> bool:
    """Are two products with X cheaper than one with K?"""
    return 2 * features.shape[2] < features.shape[1]


def _float32_will_do(features: Tensor) -> bool:
    # A GPU may round float32 products to TF32, and so may a CPU that was told to.
    return (
        features.dtype != torch.float64
        and features.is_cpu
        and not _is_narrow(features)
        and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    )


def _gram(features: Tensor) -> tuple[Tensor | None, Tensor]:
    """K, unless X is narrow, and its diagonal."""
    if _is_narrow(features):
        return None, features.detach().square().sum(2)[:, None]
    gram = _times_own_transpose(features).double()
    return gram, gram.detach().diagonal(dim1=1, dim2=2)[:, None]


def _times_own_transpose(features: Tensor) -> Tensor:
    """XXᵀ. Where the product is large, only its lower half is computed, in a few strips."""
    tasks, n_images, _ = features.shape
    if not features.is_cpu or n_images <= 32 or features.numel() < 2**21:
        return features.bmm(features.mT)
    gram, strip = features.new_empty(tasks, n_images, n_images), 32 * math.ceil(n_images / 128)
    for start in range(0, n_images, strip):
        columns = slice(start, start + strip)
        lower = features[:, start:].bmm(features[:, columns].mT)
        gram[:, columns, start:], gram[:, start:, columns] = lower.mT, lower
    return gram
