"""Prototypical networks (Snell, Swersky and Zemel, NeurIPS 2017)."""

from torch import Tensor

from ..support import Classes
from .base import Head


class ProtoNetHead(Head):
    """Minus the squared distance to each class's mean, over the number of features.

    Examples:
        >>> import torch
        >>> ProtoNetHead()(torch.randn(6, 64), torch.randn(4, 64), [7, 3, 3, 7]).shape
        torch.Size([6, 2])
    """

    def _fit(self, support: Tensor, classes: Classes) -> Tensor:
        targets = classes.one_hot(support)
        return (targets / targets.sum(2, keepdim=True)).bmm(support)

    @staticmethod
    def _compare(weights: Tensor, query: Tensor) -> Tensor:
        # Distances ignore a common offset, and their rounding error does not.
        centre = weights.detach().mean(-2, keepdim=True)
        query, means = query - centre, weights - centre
        lengths = means.square().sum(-1, keepdim=True) + query.square().sum(-1).unsqueeze(-2)
        return (2 * Head._compare(means, query) - lengths) / query.shape[-1]
