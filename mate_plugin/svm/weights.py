"""What the embedder and the head ask of the SVM: ω, and the gradient of ‖ω‖²."""

from itertools import islice
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .cvx import cvx_dual
from .interior_point import iterates
from .newton import FASTER_FACTORED
from .problem import Problem
from .solution import solve

Solver = Literal["torch", "cvxpylayers"]
SOLVERS = get_args(Solver)


def check_options(C: float, epsilon: float, solver: str) -> None:
    if not (0 < C < float("inf") and 0 < epsilon < float("inf")):
        raise ValueError(f"C and epsilon must be positive and finite, got {C} and {epsilon}.")
    if solver not in SOLVERS:
        raise ValueError(f"solver must be one of {SOLVERS}, got {solver!r}.")


def svm_weights(
    features: Tensor,
    targets: Tensor,
    C: float,
    epsilon: float,
    solver: Solver = "torch",
    iterations: int | None = None,
) -> Tensor:
    """ω (T, m, d), differentiable with respect to the features.

    With `iterations`, stop at that interior-point iterate, counting the starting point as 1.
    """
    if solver == "torch" and iterations is None:
        return _Converged.apply(features, targets, C, epsilon)
    problem = Problem.build(features, targets, C, epsilon)
    if solver == "torch" and iterations:
        dual = next(islice(iterates(problem, FASTER_FACTORED), iterations - 1, None)).dual
    else:
        dual = cvx_dual(problem)
    return dual.to(problem.features.dtype).bmm(problem.features)


def margin_gradient(
    features: Tensor, targets: Tensor, C: float, epsilon: float
) -> tuple[Tensor, Tensor]:
    """∂‖ω‖²/∂X with A moving as X moves, as factors (T, n, 2m) and (T, 2m, d)."""
    solution = solve(features, targets, C, epsilon)
    problem, dual = solution.problem, solution.dual
    adjoint = solution.adjoint(2 * (problem.times(dual) - problem.ridge * dual))
    weights = solution.weights()
    left, right = solution.pull_back(2 * weights, adjoint)
    # If the images cannot be told apart, ω and its gradient are zero but for rounding.
    noise = (problem.curvature - problem.ridge).sqrt() * dual.norm(2, (1, 2), True)
    real = weights.norm(2, (1, 2), True) > 16 * torch.finfo(weights.dtype).eps * noise
    return left * real, right


class _Converged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, targets: Tensor, C: float, epsilon: float) -> Tensor:
        ctx.solution = solve(features, targets, C, epsilon)
        ctx.save_for_backward(features)
        return ctx.solution.weights()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (features,) = ctx.saved_tensors  # raises if they were overwritten since
        solution = ctx.solution
        with torch.autocast(features.device.type, enabled=False):
            adjoint = solution.adjoint(gradient.bmm(solution.problem.features.mT).double())
            return torch.bmm(*solution.pull_back(gradient, adjoint)), None, None, None
