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

    def _logits(self, query: Tensor, support: Tensor, classes: Classes) -> Tensor:
        targets = classes.one_hot(support)
        means = (targets / targets.sum(2, keepdim=True)).bmm(support)
        # Distances ignore a common offset, and their rounding error does not.
        centre = means.detach().mean(1, keepdim=True)
        query, means = query - centre, means - centre
        lengths = means.square().sum(2, keepdim=True) + query.square().sum(2)[:, None]
        return (2 * means.bmm(query.mT) - lengths) / query.shape[2]
