"""The linear system behind every step, and behind every derivative.

For each class c: (H + D_c) x_c + ν = r_c, with Σ_c x_c = q. H is the same for all classes and D_c
is diagonal. D is given as `freedom` = 1 / (1 + D): 1 for a free entry, 0 for one held at its
bound (x = 0 there), and in between for an interior-point step.
"""

import torch
from torch import Tensor

from .problem import Problem

# Limits on classes × images², the size of a task's factors.
FASTER_FACTORED = 2**21  # beyond it, conjugate gradients are faster
_FACTORED_ON_AN_ACCELERATOR = 2**24  # where each step of conjugate gradients is a wait
FITS_FACTORED = 2**27  # up to it, a hard task is factored all the same


def newton_system(
    problem: Problem, freedom: Tensor, largest_factored: int = FASTER_FACTORED
) -> "System":
    _, n_classes, n_images = freedom.shape
    if not freedom.is_cpu:
        largest_factored = max(largest_factored, _FACTORED_ON_AN_ACCELERATOR)
    small = n_classes * n_images**2 <= largest_factored
    return Factored(problem, freedom) if small else Iterative(problem, freedom)


class Factored:
    """One Cholesky factor a class, and one for the Schur complement that gives ν."""

    def __init__(self, problem: Problem, freedom: Tensor) -> None:
        root = freedom.sqrt()
        blocks = problem.hessian[:, None] * (root[..., None] * root[..., None, :])
        blocks.diagonal(dim1=2, dim2=3).add_(1 - freedom)
        factors = torch.linalg.cholesky_ex(blocks).L
        # (H + D_c)⁻¹ = half_cᵀ half_c
        half = torch.linalg.solve_triangular(factors, root.diag_embed(), upper=False).contiguous()
        self.half, self.stacked = half.flatten(0, 1), half.flatten(1, 2)
        self.schur = torch.linalg.cholesky_ex(self.stacked.mT.bmm(self.stacked)).L

    def solve(self, rhs: Tensor, sums: Tensor | float, reduction: float) -> tuple[Tensor, Tensor]:
        """x (T, m, n) and ν (T, 1, n), exact to rounding whatever the `reduction`."""
        tasks, _, n_images = rhs.shape
        inner = rhs.reshape(-1, 1, n_images).bmm(self.half.mT).view(tasks, 1, -1)
        excess = inner.bmm(self.stacked) - sums
        multipliers = torch.cholesky_solve(excess.mT, self.schur).mT
        inner = inner.baddbmm(multipliers, self.stacked.mT, alpha=-1)
        return inner.view(-1, 1, n_images).bmm(self.half).view_as(rhs), multipliers


class Iterative:
    """Conjugate gradients, projected on the sums. Memory is of the order of the dual itself."""

    def __init__(self, problem: Problem, freedom: Tensor) -> None:
        self.problem = problem
        self.barrier = torch.where(freedom > 0, (1 - freedom) / freedom, 0)
        self.inverse_diagonal = freedom / (freedom * problem.diagonal + (1 - freedom))
        self.shares = self.inverse_diagonal / self.inverse_diagonal.sum(1, keepdim=True)

    def solve(self, rhs: Tensor, sums: Tensor | float, reduction: float) -> tuple[Tensor, Tensor]:
        """x and ν, with the residual shrunk by the factor `reduction`."""
        x = self.shares * sums
        residual, preconditioned, size = self._project(rhs - self._times(x))
        goal, direction = size * reduction**2, preconditioned
        for _ in range(4 * rhs.shape[2]):
            running = size > goal
            if not running.any():
                break
            product = self._times(direction)
            step = torch.where(running, size / _dot(direction, product), 0)
            x = x.addcmul(step, direction)
            previous = size
            residual, preconditioned, size = self._project(residual.addcmul(-step, product))
            direction = preconditioned.addcmul(torch.where(running, size / previous, 0), direction)
        return x, self._mean(rhs - self._times(x))

    def _times(self, x: Tensor) -> Tensor:
        return self.problem.times(x).addcmul_(self.barrier, x)

    def _mean(self, residual: Tensor) -> Tensor:
        return (self.shares * residual).sum(1, keepdim=True)

    def _project(self, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        residual = residual - self._mean(residual)
        preconditioned = self.inverse_diagonal * residual
        return residual, preconditioned, _dot(residual, preconditioned)


System = Factored | Iterative


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2), keepdim=True)
