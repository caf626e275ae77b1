"""A guess at the active set, by Douglas–Rachford splitting.

The quadratic and the sums are one half, and the bounds the other. All classes and all steps then
share one inverse, so tens of these steps cost less than one Newton step.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .problem import Problem

_RELAXATION = 1.8
_MOST_STEPS = 60


def warm_start(problem: Problem) -> tuple[Tensor, Tensor]:
    """A rough dual, and which of its entries look free."""
    upper = problem.upper
    n_classes, n_images = upper.shape[1:]
    # A typical curvature: about half the mean squared distance between images, plus ε.
    common = problem.times(torch.full_like(problem.diagonal, 1 / n_images))
    stiffness = 1.2 * (problem.diagonal - common).mean(2, keepdim=True)
    damp = _damping(problem, stiffness)
    point = offset = damp((problem.targets - 1 / n_classes) / stiffness)
    for _ in range(min(2 + n_images // 2, _MOST_STEPS)):
        bounded = torch.minimum(point, upper)
        reflected = point.lerp(bounded, 2)
        reflected.sub_(reflected.sum(1, keepdim=True), alpha=1 / n_classes)
        point = point.add(damp(reflected).add_(offset).sub_(bounded), alpha=_RELAXATION)
    # Each image needs a free entry, or its sum could not be 0.
    excess = point - upper
    return point, excess <= excess.amin(1, keepdim=True).clamp_(min=0)


def _damping(problem: Problem, stiffness: Tensor) -> Callable[[Tensor], Tensor]:
    """Multiplication by (I + H / stiffness)⁻¹: by Woodbury's identity if H is not stored."""
    if problem.stored is not None:
        inverse = _inverse_of_one_plus(problem.stored / stiffness)
        return lambda dual: dual.bmm(inverse)
    total = stiffness + problem.ridge
    scaled = problem.features / total.sqrt()
    back = _inverse_of_one_plus(scaled.mT.bmm(scaled)).bmm(scaled.mT)
    return lambda dual: dual.baddbmm(dual.bmm(scaled), back, alpha=-1).mul_(stiffness / total)


def _inverse_of_one_plus(matrix: Tensor) -> Tensor:
    matrix.diagonal(dim1=1, dim2=2).add_(1)
    return torch.cholesky_inverse(torch.linalg.cholesky_ex(matrix).L)
