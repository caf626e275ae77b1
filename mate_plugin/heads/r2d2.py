"""R2D2 (Bertinetto, Henriques, Torr and Vedaldi, ICLR 2019)."""

import torch
from torch import Tensor

from ..support import Classes
from ..svm import check_size
from .base import Head


class R2D2Head(Head):
    """Ridge regression on the one-hot labels, solved in the dual.

    Args:
        ridge: The regularisation strength λ.

    Examples:
        >>> R2D2Head()(torch.randn(6, 64), torch.randn(4, 64), [7, 3, 3, 7]).shape
        torch.Size([6, 2])
    """

    def __init__(self, ridge: float = 50.0) -> None:
        super().__init__()
        if not ridge > 0:
            raise ValueError(f"ridge must be positive, got {ridge}.")
        self.ridge = ridge

    def _fit(self, support: Tensor, classes: Classes) -> Tensor:
        check_size(support.shape[1], classes.counts[0])
        support = support.double()
        gram = support.bmm(support.mT)
        gram.diagonal(dim1=1, dim2=2).add_(self.ridge)
        dual = torch.linalg.solve_ex(gram, classes.one_hot(support).mT).result
        return dual.mT.bmm(support)
