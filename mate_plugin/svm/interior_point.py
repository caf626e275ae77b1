"""Mehrotra's predictor-corrector method: slower than active-set steps, but it does not cycle.

The starting point and the step rule are those of the OptNet solver (Amos and Kolter, 2017), so
that stopping early gives the regularised solution that MetaOptNet tests with.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .newton import System, newton_system
from .problem import Problem

_REDUCTION = 1e-6


class Point(NamedTuple):
    dual: Tensor
    slack: Tensor  # C·Y − dual, once feasible
    pressure: Tensor  # the multipliers of the bounds

    def gap(self) -> Tensor:
        return (self.slack * self.pressure).mean((1, 2), keepdim=True)

    def moved(self, direction: "Point", caution: float) -> "Point":
        """A full step, or the fraction `caution` of the way to the boundary."""
        shrinking = torch.maximum(
            -direction.slack / self.slack, -direction.pressure / self.pressure
        )
        length = 1 / (shrinking.amax((1, 2), keepdim=True) / caution).clamp(min=1)
        return Point(*(part + length * move for part, move in zip(self, direction, strict=True)))


def iterates(problem: Problem, largest_factored: int) -> Iterator[Point]:
    """The starting point and every later one, without end. Autograd can follow them."""
    system = newton_system(problem, torch.full_like(problem.targets, 0.5), largest_factored)
    dual, _ = system.solve(problem.targets + problem.upper, 0.0, _REDUCTION)
    point = Point(dual, _positive(problem.upper - dual), _positive(dual - problem.upper))
    while True:
        yield point
        freedom = point.slack / (point.slack + point.pressure)
        system = newton_system(problem, freedom, largest_factored)
        predictor = _direction(problem, system, point, 0.0)
        gap = point.gap()
        centre = gap * (point.moved(predictor, 1.0).gap() / gap) ** 3
        aim = centre - predictor.slack * predictor.pressure
        point = point.moved(_direction(problem, system, point, aim), 0.999)


def _positive(values: Tensor) -> Tensor:
    least = values.amin((1, 2), keepdim=True)
    return torch.where(least <= 0, values - least + 1, values)


def _direction(problem: Problem, system: System, point: Point, aim: Tensor | float) -> Point:
    """The Newton step towards feasibility and slack × pressure = `aim`."""
    dual, slack, pressure = point
    infeasible = problem.upper - dual - slack
    pull = (aim - pressure * infeasible) / slack
    descent = problem.targets - problem.times(dual) - pull
    step, _ = system.solve(descent, -dual.sum(1, keepdim=True), _REDUCTION)
    return Point(step, infeasible - step, pull - pressure + pressure / slack * step)
