"""Attention from a convex model of your own: here a lasso, written in cvxpy."""

import cvxpy as cp
import torch
from cvxpylayers.torch import CvxpyLayer

from mate_plugin import MATEEmbedder

n_images, n_features, n_way = 20, 8, 2
weights = cp.Variable((n_features, n_way))
x, y = cp.Parameter((n_images, n_features)), cp.Parameter((n_images, n_way))
lasso = cp.Problem(cp.Minimize(cp.sum_squares(x @ weights - y) + 4 * cp.norm1(weights)))
layer = CvxpyLayer(lasso, parameters=[x, y], variables=[weights], solver="DIFFCP")


def criterion(features, one_hot):
    """The attention is the size of this number's gradient with respect to the features."""
    (solution,) = layer(features, one_hot - one_hot.mean(0))
    return solution.square().sum()


torch.manual_seed(0)
labels = torch.arange(n_images) % n_way
features = torch.randn(n_images, n_features)
features[:, 3] += 4 * labels - 2  # synthetic: only this feature tells the classes apart

embedder = MATEEmbedder(criterion)  # or wrap_backbone(..., attention=criterion)
print("Attention by feature:", embedder.attention(features, labels).sum(0).numpy().round(2))
