"""Primal-dual active-set steps: exact after a few of them, unless they cycle."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .newton import FASTER_FACTORED, System, newton_system
from .problem import Problem

_TOLERANCE = 1e-9
_ROUNDING = 1e-15


class Outcome(NamedTuple):
    dual: Tensor
    free: Tensor  # the entries that are not at their bound
    settled: Tensor  # (T,): does the task meet the optimality conditions?
    all_settled: bool
    system: System  # of the last step, so valid for the tasks that settled


def active_set(
    problem: Problem,
    dual: Tensor,
    free: Tensor,
    steps: int,
    largest_factored: int = FASTER_FACTORED,
) -> Outcome:
    """Solve with the bound entries held, then move every entry that is on the wrong side."""
    for taken in range(1, steps + 1):
        dual = torch.where(free, dual, problem.upper)
        system = newton_system(problem, free.double(), largest_factored)
        descent = problem.targets - problem.times(dual)
        step, multipliers = system.solve(descent, -dual.sum(1, keepdim=True), reduction=1e-2)
        dual = dual + step
        pressure = descent - problem.times(step) - multipliers  # 0 if free, ≥ 0 at a bound
        tolerance = _TOLERANCE + _ROUNDING * problem.curvature * vector_norm(dual, 1, (1, 2), True)
        violation = torch.where(free, (dual - problem.upper) * problem.curvature, -pressure)
        error = torch.maximum(violation, pressure.abs() * free)
        settled = (error <= tolerance).flatten(1).all(1)
        # Asking waits for an accelerator, where a step too many costs less.
        if (dual.is_cpu or taken in (3, 8, 16, steps)) and settled.all():
            return Outcome(dual, free, settled, True, system)
        free = free ^ (violation > tolerance)
    return Outcome(dual, free, settled, False, system)
