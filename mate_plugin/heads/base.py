"""What the heads share: shapes, labels, checks and the learned scale."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from .._torch.precision import run_eagerly, run_exactly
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
        logits = run_exactly(self._logits, query, support.to(query.device), support_labels)
        return self.scale.to(logits.device) * logits

    def fit(self, support: Tensor, support_labels: Labels) -> "FittedHead":
        """A module from query features to the logits of `forward`, to keep or to export."""
        classes = run_eagerly(Classes.of, support_labels, support.shape[:-1])
        supports = as_tasks(support, "support features")
        require_finite(supports, "support features")
        weights = run_exactly(lambda x: self._fit(x, classes).to(x.dtype), supports)
        task = slice(None) if support.ndim == 3 else 0
        scale = self.scale.to(weights.device, copy=True)
        return FittedHead(weights[task], scale, classes.names[task], self._compare)

    def _logits(self, query: Tensor, support: Tensor, labels: Labels) -> Tensor:
        queries, supports = as_tasks(query, "query features"), as_tasks(support, "support features")
        if query.shape[:-2] != support.shape[:-2] or query.shape[-1] != support.shape[-1]:
            raise ValueError(
                f"Query features {tuple(query.shape)} and support features "
                f"{tuple(support.shape)} must agree in the number of tasks and of features."
            )
        weights = self._fit(supports, Classes.of(labels, support.shape[:-1]))
        logits = self._compare(weights.to(queries.dtype), queries)
        if not math.isfinite(logits.detach().sum()):
            require_finite(supports, "support features")
            require_finite(queries, "query features")
        return (logits if query.ndim == 3 else logits[0]).mT.contiguous()

    def _fit(self, support: Tensor, classes: Classes) -> Tensor:
        """A vector for each class, (T, m, d)."""
        raise NotImplementedError

    @staticmethod
    def _compare(weights: Tensor, query: Tensor) -> Tensor:
        """(…, m, q): in this order the backward pass reads memory several times faster."""
        return weights @ query.transpose(-1, -2)


class FittedHead(nn.Module):
    """What `Head.fit` returns: logits (q, m) for query features (q, d), or both with a task axis.

    Attributes:
        weights: A vector for each class.
        classes: The label of each column.

    Examples:
        >>> from mate_plugin.heads import ProtoNetHead
        >>> fitted = ProtoNetHead().fit(torch.tensor([[0.0], [10.0]]), ["cat", "dog"])
        >>> fitted.classes[fitted(torch.tensor([[9.0]])).argmax()]
        'dog'
    """

    weights: Tensor
    scale: Tensor

    def __init__(
        self, weights: Tensor, scale: Tensor, classes: list, compare: Callable[..., Tensor]
    ) -> None:
        super().__init__()
        self.register_buffer("weights", weights)
        self.register_buffer("scale", scale)
        self.classes, self.compare = classes, compare

    def forward(self, query: Tensor) -> Tensor:
        kind = query.device.type
        with (
            torch.autocast(kind, enabled=False)
            if torch.is_autocast_enabled(kind)
            else nullcontext()
        ):
            logits = self.compare(self.weights, query.to(self.weights.dtype))
        return self.scale * logits.transpose(-1, -2)
