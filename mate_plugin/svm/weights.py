"""What the embedder and the head ask of the SVM: ω, and the gradient of ‖ω‖²."""

from itertools import islice
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._torch.precision import run_exactly
from .cvx import cvx_dual
from .interior_point import iterates
from .newton import FASTER_FACTORED
from .problem import Problem
from .solution import Solution, solve

Solver = Literal["torch", "cvxpylayers"]
SOLVERS = get_args(Solver)

_FLOAT32_CANCELLATION = 30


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
    problem, weights = solution.problem, solution.weights()
    # How far the terms of ω = AX cancel. The gradient's rounding error grows with the square.
    terms = (problem.curvature - problem.ridge).sqrt() * vector_norm(solution.dual, 2, (1, 2), True)
    size = vector_norm(weights, 2, (1, 2), True)
    if weights.dtype == torch.float64:
        weights *= size > 1e-14 * terms  # if no two images can be told apart, only noise is left
    elif (terms > _FLOAT32_CANCELLATION * size).any():
        return margin_gradient(features.double(), targets, C, epsilon)
    return solution.pull_back(2 * weights, weights)


class _Converged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, targets: Tensor, C: float, epsilon: float) -> Tensor:
        with torch.inference_mode():  # which makes each small operation cheaper
            ctx.solution = solve(features, targets, C, epsilon)
        weights = ctx.solution.weights()
        ctx.save_for_backward(features, weights)
        return weights

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return (
            run_exactly(_pull_back, gradient, ctx.saved_tensors[1], ctx.solution),
            None,
            None,
            None,
        )


def _pull_back(gradient: Tensor, weights: Tensor, solution: Solution) -> Tensor:
    with torch.inference_mode():
        factors = solution.pull_back(gradient, weights)
    return torch.bmm(*factors)
