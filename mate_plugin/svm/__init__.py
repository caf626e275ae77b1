"""The multi-class SVM of Crammer and Singer, on batches of tensors.

Everything here is class-major: targets and dual variables are (tasks, classes, images) and the
weights ω are (tasks, classes, features).
"""

from .problem import MAX_IMAGES, MAX_IMAGES_TIMES_CLASSES, check_size
from .solution import Solution, solve
from .weights import SOLVERS, Solver, check_options, margin_gradient, svm_weights

__all__ = [
    "MAX_IMAGES",
    "MAX_IMAGES_TIMES_CLASSES",
    "SOLVERS",
    "Solution",
    "Solver",
    "check_options",
    "check_size",
    "margin_gradient",
    "solve",
    "svm_weights",
]
