"""MetaOptNet (Lee, Maji, Ravichandran and Soatto, CVPR 2019)."""

from torch import Tensor

from .. import svm
from ..support import Classes
from .base import Head


class MetaOptNetHead(Head):
    """A multi-class SVM fitted to the support set, differentiable through its solution.

    In training mode the SVM is solved to optimality. In eval mode it stops early, as in the
    paper, which regularises it.

    Args:
        C: The bound on the dual variables.
        epsilon: The ridge added to the kernel matrix.
        eval_iterations: Interior-point iterations in eval mode, counted as qpth's `maxIter`
            counts them. `None` solves to optimality there too.
        solver: `"torch"`, or `"cvxpylayers"` for the much slower reference, which never stops
            early.

    Examples:
        >>> import torch
        >>> MetaOptNetHead()(torch.randn(6, 64), torch.randn(4, 64), [7, 3, 3, 7]).shape
        torch.Size([6, 2])
    """

    def __init__(
        self,
        *,
        C: float = 0.1,
        epsilon: float = 1.0,
        eval_iterations: int | None = 3,
        solver: svm.Solver = "torch",
    ) -> None:
        super().__init__()
        svm.check_options(C, epsilon, solver)
        if eval_iterations is not None and not 1 <= eval_iterations <= 10:
            raise ValueError(
                f"eval_iterations must be from 1 to 10, got {eval_iterations}. For a converged "
                "solution pass None."
            )
        self.C, self.epsilon, self.solver = C, epsilon, solver
        self.eval_iterations = eval_iterations

    def _fit(self, support: Tensor, classes: Classes) -> Tensor:
        svm.check_size(support.shape[1], classes.counts[0])
        iterations = None if self.training else self.eval_iterations
        return svm.svm_weights(
            support, classes.one_hot(support), self.C, self.epsilon, self.solver, iterations
        )
