"""What the heads share: shapes, labels, checks and the learned scale."""

import math

import torch
from torch import Tensor, nn

from ..eager import run_exactly
from ..support import Classes, Labels, as_tasks, require_finite


class Head(nn.Module):
    """A classifier that is fitted to each support set, times a learned `scale` that starts at 1.

    Examples:
        >>> from mate_plugin.heads import ProtoNetHead
        >>> support = torch.tensor([[0.0], [10.0]])
        >>> ProtoNetHead()(torch.tensor([[9.0]]), support, [7, 3]).argmax(1)  # label 3 sorts first
        tensor([0])
    """

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, query: Tensor, support: Tensor, support_labels: Labels) -> Tensor:
        """Logits (T, q, m) for query (T, q, d), support (T, n, d) and labels (T, n).

        One task may come without T. Columns are in sorted label order. The result is float32,
        or float64 for float64 features.

        Raises:
            ValueError: The shapes disagree, the features are not finite, a task has one class,
                or the tasks differ in their number of classes.
        """
        return self.scale * run_exactly(self._checked_logits, query, support, support_labels)

    def _checked_logits(self, query: Tensor, support: Tensor, labels: Labels) -> Tensor:
        queries, supports = as_tasks(query, "query features"), as_tasks(support, "support features")
        if query.shape[:-2] != support.shape[:-2] or query.shape[-1] != support.shape[-1]:
            raise ValueError(
                f"Query features {tuple(query.shape)} and support features "
                f"{tuple(support.shape)} must agree in the number of tasks and of features."
            )
        logits = self._logits(queries, supports, Classes.of(labels, support.shape[:-1]))
        if not math.isfinite(logits.detach().sum()):
            require_finite(supports, "support features")
            require_finite(queries, "query features")
        return (logits if query.ndim == 3 else logits[0]).mT.contiguous()

    def _logits(self, query: Tensor, support: Tensor, classes: Classes) -> Tensor:
        """(T, m, q): in this order the backward pass reads memory several times faster."""
        raise NotImplementedError
