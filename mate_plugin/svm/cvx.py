"""The same problem on cvxpylayers: slow, and an independent reference."""

import threading
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .problem import Problem

_SOLVER_ARGS = {"eps": 1e-10, "max_iters": 200_000, "mode": "dense"}
_ONE_THREAD_AT_A_TIME = threading.Lock()


def cvx_dual(problem: Problem) -> Tensor:
    """A (T, m, n), differentiable with respect to the Hessian."""
    # In units where the Hessian is of order 1, which the cone solver's tolerances assume.
    root = torch.linalg.cholesky(problem.hessian / problem.curvature)
    inputs = (root, problem.targets, problem.upper * problem.curvature)
    with _ONE_THREAD_AT_A_TIME:
        layer = _layer(*problem.targets.shape[1:])
        (dual,) = layer(*(part.cpu() for part in inputs), solver_args=_SOLVER_ARGS)
    return dual.to(root.device) / problem.curvature


@lru_cache(maxsize=16)
def _layer(n_classes: int, n_images: int) -> Any:
    """Kept out of every module, because a CvxpyLayer can be neither copied nor pickled."""
    try:
        import cvxpy as cp
        from cvxpylayers.torch import CvxpyLayer
    except ImportError as error:
        raise ImportError(
            'solver="cvxpylayers" needs `pip install cvxpy cvxpylayers`. The default solver does '
            "not."
        ) from error
    dual = cp.Variable((n_classes, n_images))
    root = cp.Parameter((n_images, n_images))
    targets, upper = cp.Parameter(dual.shape), cp.Parameter(dual.shape)
    objective = cp.sum_squares(dual @ root) / 2 - cp.sum(cp.multiply(targets, dual))
    problem = cp.Problem(cp.Minimize(objective), [dual <= upper, cp.sum(dual, axis=0) == 0])
    # Of the back ends, this one gives the most accurate gradients.
    return CvxpyLayer(problem, [root, targets, upper], [dual], solver="DIFFCP")
