"""The model-aware task embedding: equations 2 and 3 of Chen et al., NeurIPS 2020."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from . import svm
from ._torch.precision import run_eagerly, run_exactly
from .support import Classes, Labels, as_tasks, require_finite

Criterion = Callable[[Tensor, Tensor], Tensor]
Attention = Literal["svm", "relevance", "uniform"] | Criterion

_VARIANCE_FLOOR = 0.3  # of the mean variance, so that nearly constant features stay small
_STANDARD_NORM = 2.0  # of a whole support set: small, so that every image is a support vector


class MATEEmbedder(nn.Module):
    """Summarise a support set as one vector, weighting each feature by how much a model needs it.

    The attention is G = c·|∂‖ω‖²/∂X| (equation 3), where ω is an SVM fitted to the features X
    and c makes a task's G sum to d. The embedding is Σₖ Gₖ ⊙ Xₖ (equation 2). G is a constant
    for backpropagation. Where the derivative is zero throughout, G is uniform.

    It has no parameters, and needs finite features and at least two classes a task.

    Args:
        attention: `"svm"`; `"uniform"`, which gives the plain mean; or a function from one
            task's features (n, d) and one-hot labels (n, m), both float64, to a differentiable
            scalar that takes the place of ‖ω‖². `"relevance"` is our extension. It standardises X
            within the task and takes the absolute value after the sum, so that the embedding
            tells which features separate the classes, and not what the images show.
        C: The SVM's bound on its dual variables.
        epsilon: The ridge added to the SVM's kernel matrix.
        solver: `"torch"`, or `"cvxpylayers"` for the much slower reference.

    Examples:
        >>> features, labels = torch.randn(8, 10, 64), torch.arange(5).repeat(8, 2)
        >>> MATEEmbedder()(features, labels).shape
        torch.Size([8, 64])
    """

    def __init__(
        self,
        attention: Attention = "svm",
        *,
        C: float = 0.1,
        epsilon: float = 1.0,
        solver: svm.Solver = "torch",
    ) -> None:
        super().__init__()
        if not callable(attention) and attention not in ("svm", "relevance", "uniform"):
            raise ValueError(
                f'attention must be "svm", "relevance", "uniform" or a function, got {attention!r}.'
            )
        svm.check_options(C, epsilon, solver)
        self.C, self.epsilon, self.solver = C, epsilon, solver
        self.kind: Attention
        # Never a child module: its weights get no gradient, and it may hold a CvxpyLayer.
        vars(self)["kind"] = attention

    def forward(self, features: Tensor, labels: Labels) -> Tensor:
        """The embedding (T, d) of features (T, n, d) and labels (T, n), or (d,) without T.

        The result is float32, or float64 for float64 features.

        Raises:
            ValueError: The features are not finite, a task has one class or is past the size
                limit, or the labels do not match the features.
        """
        return run_exactly(self._embed, features, labels)

    def attention(self, features: Tensor, labels: Labels) -> Tensor:
        """G, with the shape of `features`. It is non-negative and sums to d over a task."""
        return run_exactly(self._attention, features, labels)

    def classes(self, labels: Labels, images_shape: Sequence[int]) -> Classes:
        """The labels, checked, so that a bad task is refused before any features are computed."""
        return run_eagerly(self._classes, labels, images_shape)

    def _classes(self, labels: Labels, images_shape: Sequence[int]) -> Classes:
        classes = Classes.of(labels, images_shape)
        if self.kind in ("svm", "relevance"):
            svm.check_size(images_shape[-1], max(classes.counts))
        return classes

    def extra_repr(self) -> str:
        return f"{self.kind!r}, C={self.C}, epsilon={self.epsilon}, solver={self.solver!r}"

    def _embed(self, features: Tensor, labels: Labels) -> Tensor:
        if self.kind == "relevance":
            return self._relevance(features, labels)
        size, constant = self._weights(features, labels)
        weighted = size * features if features.requires_grad else size.mul_(features)
        return weighted.sum(-2) * constant

    def _attention(self, features: Tensor, labels: Labels) -> Tensor:
        features = _standardised(features) if self.kind == "relevance" else features
        size, constant = self._weights(features, labels)
        return size.mul_(constant[..., None])

    def _relevance(self, features: Tensor, labels: Labels) -> Tensor:
        """The size of ‖ω‖²'s derivative by the scale of each feature, with a mean of 1."""
        standard = _standardised(features)
        tasks = as_tasks(standard.detach(), "support features")
        derivative = self._sensitivity(tasks, self._classes(labels, features.shape[:-1]))
        size = (derivative.to(tasks.dtype).view_as(standard) * standard).sum(-2).abs()
        return size / (size.detach().mean(-1, keepdim=True) + 1e-10)

    def _weights(self, features: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        """G in two factors, |∂‖ω‖²/∂X| and c, which saves a pass over it."""
        tasks = as_tasks(features.detach(), "support features")
        classes = self._classes(labels, features.shape[:-1])
        size = self._sensitivity(tasks, classes).abs_()
        totals = size.sum((1, 2), keepdim=True)
        if size.dtype != tasks.dtype or not (totals > 1e-20).all():  # c must fit the dtype too
            size = torch.where(totals > 0, size / totals, 1).to(tasks.dtype)
            totals = size.sum((1, 2), keepdim=True)
        return size.view(features.shape), (tasks.shape[2] / totals).view(*features.shape[:-2], 1)

    def _sensitivity(self, tasks: Tensor, classes: Classes) -> Tensor:
        """∂‖ω‖²/∂X."""
        if len(set(classes.counts)) > 1:
            each = (Classes([ranks], [names]) for ranks, names in zip(*classes, strict=True))
            return torch.cat(list(map(self._sensitivity, tasks.split(1), each)))
        if self.kind in ("svm", "relevance") and self.solver == "torch":
            with torch.inference_mode():  # which makes each small operation cheaper
                factors = svm.margin_gradient(tasks, classes.one_hot(tasks), self.C, self.epsilon)
            return torch.bmm(*factors)
        require_finite(tasks, "support features")
        if self.kind == "uniform":
            return torch.ones_like(tasks)
        criterion = self.kind if callable(self.kind) else self._reference_margin
        pairs = zip(tasks, classes.one_hot(tasks).mT, strict=True)
        return torch.stack([_gradient(criterion, *task) for task in pairs])

    def _reference_margin(self, features: Tensor, one_hot: Tensor) -> Tensor:
        weights = svm.svm_weights(
            features[None], one_hot.T[None], self.C, self.epsilon, self.solver
        )
        return weights.square().sum()


def _standardised(features: Tensor) -> Tensor:
    """Each feature with a mean of 0 and about the same variance, over a task's images."""
    tasks = as_tasks(features, "support features")
    require_finite(tasks, "support features")
    centred = tasks - tasks[:, :1]  # first, so that equal images give exactly zero
    centred = centred - centred.mean(1, keepdim=True)
    squares = centred.square().sum(1, keepdim=True)
    squares = squares + _VARIANCE_FLOOR * squares.mean(2, keepdim=True) + 1e-20
    return (centred * (_STANDARD_NORM * (tasks.shape[2] * squares).rsqrt())).view(features.shape)


def _gradient(criterion: Criterion, features: Tensor, one_hot: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        features = features.to(torch.float64, copy=True).requires_grad_()
        value = criterion(features, one_hot.to(torch.float64, copy=True))
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            raise ValueError(
                "The attention criterion must return one scalar tensor that is differentiable "
                f"with respect to the features; it returned {value!r}."
            )
        (gradient,) = torch.autograd.grad(value, features)
    if not gradient.isfinite().all():
        raise ValueError("The attention criterion's gradient is not finite on finite features.")
    return gradient
