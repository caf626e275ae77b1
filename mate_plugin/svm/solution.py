"""The converged SVM and its derivative."""

from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from .active_set import active_set
from .interior_point import iterates
from .newton import FITS_FACTORED, System, newton_system
from .problem import Problem
from .warm_start import warm_start

_ACTIVE_SET_STEPS = 30
_INTERIOR_POINT_STEPS = 100
_POLISHING_STEPS = 8


@dataclass
class Solution:
    problem: Problem
    dual: Tensor  # A (T, m, n)
    system: System  # on the free entries of A

    def weights(self) -> Tensor:
        """ω = AX."""
        problem, dual = self.problem, self.dual
        if problem.stored is not None and problem.features.dtype == torch.float64:
            # One image under two labels gives large entries that cancel. Cancel them here, where
            # the rounding error stays in the span of the images.
            squares = problem.diagonal - problem.ridge
            same = (squares + squares.mT) * (1 - 1e-13) <= 2 * problem.stored
            dual = dual.bmm(same.double() / same.sum(2, keepdim=True))
        return dual.to(problem.features.dtype).bmm(problem.features)

    def pull_back(self, gradient: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """From a gradient for ω to the total one for X, as factors (T, n, 2m) and (T, 2m, d)."""
        features = self.problem.features
        for_dual = features.bmm(gradient.mT).mT.double()
        adjoint = self.system.solve(for_dual, 0.0, reduction=1e-8)[0].to(features.dtype)  # Z
        left = torch.cat([self.dual.to(features.dtype), -adjoint], 1).mT
        return left, torch.cat([gradient.baddbmm(adjoint, features, alpha=-1), weights], 1)


def solve(features: Tensor, targets: Tensor, C: float, epsilon: float) -> Solution:
    """Solve a batch of tasks to optimality. No autograd is involved."""
    problem = Problem.build(features.detach(), targets, C, epsilon)
    dual, free, settled, done, system = active_set(problem, *warm_start(problem), _ACTIVE_SET_STEPS)
    if not done:
        hard = ~settled
        dual[hard], free[hard] = _solve_surely(problem.select(hard))
        system = newton_system(problem, free.double(), FITS_FACTORED)
    return Solution(problem, dual, system)


def _solve_surely(problem: Problem) -> tuple[Tensor, Tensor]:
    """Follow the central path until it shows the active set, which then gives the exact answer."""
    dual, free = torch.zeros_like(problem.targets), problem.targets > 0
    done = torch.zeros(len(dual), dtype=torch.bool, device=dual.device)
    for point in islice(iterates(problem, FITS_FACTORED), _INTERIOR_POINT_STEPS):
        size = point.dual.abs().amax((1, 2), keepdim=True)
        gap = (point.gap() / size).flatten()
        if not (~done & (gap < 1e-8)).any():
            continue
        guess = point.slack > size * point.pressure
        polished = active_set(problem, point.dual, guess, _POLISHING_STEPS, FITS_FACTORED)
        # Rounding can keep a degenerate task from settling; the path's own end then stands.
        for ready, (new_dual, new_free) in (
            (polished.settled, polished[:2]),
            (gap < 1e-13, (point.dual, guess)),
        ):
            new = ready & ~done
            dual[new], free[new] = new_dual[new], new_free[new]
            done |= new
        if done.all():
            return dual, free
    raise RuntimeError(
        "The SVM solver broke down on finite features, whose squared length reaches "
        f"{problem.curvature.max():.3g}. Scale them down, or raise epsilon."
    )
