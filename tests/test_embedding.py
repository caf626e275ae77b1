import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mate_plugin import MATEEmbedder, svm

embed = MATEEmbedder()


def random_task(seed):
    """2 to 50 classes, unequal shots, repeats, and scales from 1e-3 to 1e3."""
    torch.manual_seed(seed)
    ways = [2, 3, 5, 10, 50][seed % 5]
    labels = torch.arange(ways).repeat_interleave(torch.randint(1, 2 + seed % 3, (ways,)))
    width = [4, 64][seed % 2] if ways < 50 else 64
    features = 10.0 ** (seed % 7 - 3) * torch.randn(len(labels), width, dtype=torch.float64).relu()
    if seed % 4 == 3 and ways > 2:
        features[-1] = features[1] = features[0]
    return features, labels


@pytest.mark.parametrize("seed", range(35))
def test_support_order_and_label_names_do_not_matter(seed):
    features, labels = random_task(seed)
    order, names = torch.randperm(len(labels)), 1000 * torch.randperm(50) - 7000
    expected = embed(features, labels)
    assert (
        embed(features[order], names[labels[order]]) - expected
    ).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("seed", range(35))
def test_float32_agrees_with_float64(seed):
    features, labels = random_task(seed)
    expected = embed(features.float().double(), labels)
    assert (embed(features.float(), labels) - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [3, 10, 30, 100, 1000])
@pytest.mark.parametrize(("n", "width"), [(25, 64), (25, 2560), (40, 24), (100, 16)])
def test_order_does_not_matter_when_the_classes_cannot_be_separated(n, width, scale, dtype):
    features, labels = (
        scale * torch.randn(4, n, width, dtype=dtype),
        torch.arange(n).repeat(4, 1) % 5,
    )
    features[:, 1] = features[:, 0]
    order, expected = torch.randperm(n), embed(features.double(), labels)
    errors = (embed(features[:, order], labels[:, order]) - expected).norm(dim=1)
    assert (errors < 1e-3 * expected.norm(dim=1)).all()


def test_equations_2_and_3():
    features, labels = torch.randn(3, 6, 9, requires_grad=True), torch.arange(3).repeat(3, 2)
    attention = embed.attention(features, labels)
    assert (attention >= 0).all() and not attention.requires_grad
    assert_close(attention.sum((1, 2)), torch.full((3,), 9.0))
    embedding = embed(features, labels)
    assert_close(embedding, (attention * features).sum(1))
    assert_close(torch.autograd.grad(embedding.sum(), features)[0], attention)


def test_uniform_attention_is_the_mean():
    features = torch.randn(4, 5)
    assert_close(MATEEmbedder("uniform")(features, [0, 0, 0, 1]), features.mean(0))


def test_zero_features_get_uniform_attention():
    features = torch.cat([torch.zeros(1, 4, 5), torch.randn(1, 4, 5)])
    attention = embed.attention(features, [[0, 0, 1, 1]] * 2)
    assert_close(attention[0], torch.full((4, 5), 0.25))
    assert_close(attention[1], embed.attention(features[1], [0, 0, 1, 1]))


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_indistinguishable_images_get_uniform_attention(scale):
    features = scale * torch.rand(40).expand(15, 40)
    assert_close(embed.attention(features, torch.arange(5).repeat(3)), torch.full((15, 40), 1 / 15))


def test_tasks_in_a_batch_may_differ_in_their_classes():
    features, labels = torch.randn(2, 4, 5), [[0, 0, 1, 1], [5, 6, 7, 7]]
    assert_close(embed(features, labels)[1], embed(features[1], labels[1]))


def test_autocast_and_inference_mode():
    features, labels = torch.randn(6, 20).bfloat16(), [0, 1, 2] * 2
    with torch.autocast("cpu"), torch.inference_mode():
        found = embed(features, labels)
    assert_close(found, embed(features.float(), labels))


def test_a_criterion_written_in_cvxpy():
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    weights, x, y = cp.Variable((4, 2)), cp.Parameter((6, 4)), cp.Parameter((6, 2))
    ridge = cp.Problem(cp.Minimize(cp.sum_squares(x @ weights - y) + cp.sum_squares(weights)))
    layer = CvxpyLayer(ridge, parameters=[x, y], variables=[weights], solver="DIFFCP")

    def in_cvxpy(x, y):
        return layer(x, y, solver_args={"eps": 1e-10})[0].square().sum()

    def in_closed_form(x, y):
        return torch.linalg.solve(x.T @ x + torch.eye(4), x.T @ y).square().sum()

    features, labels = torch.randn(2, 6, 4), torch.arange(2).repeat(2, 3)
    with torch.inference_mode():
        found = MATEEmbedder(in_cvxpy)(features, labels)
    assert_close(found, MATEEmbedder(in_closed_form)(features, labels), atol=1e-3, rtol=1e-3)
    assert not torch.allclose(found, embed(features, labels), atol=1e-2)


def test_the_reference_solver_can_be_copied_after_use():
    embedder, features = MATEEmbedder(solver="cvxpylayers"), torch.randn(4, 5)
    expected = embedder(features, [0, 0, 1, 1])
    for twin in (copy.deepcopy(embedder), pickle.loads(pickle.dumps(embedder))):
        assert_close(twin(features, [0, 0, 1, 1]), expected)


@pytest.mark.parametrize(
    "embedder", [embed, MATEEmbedder("uniform"), MATEEmbedder(solver="cvxpylayers")]
)
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_non_finite_features_are_named(embedder, bad):
    features = torch.randn(2, 4, 5)
    features[1, 2, 3] = bad
    with pytest.raises(ValueError, match=r"not finite.*image 2 of task 1"):
        embedder(features, [[0, 0, 1, 1]] * 2)


@pytest.mark.parametrize(
    ("shape", "labels", "message"),
    [
        ((4, 5), [3, 3, 3, 3], r"only one class \(label 3\)"),
        ((4, 5), [0, 1, 0], "one integer or string for each image"),
        ((2, 4, 5), [0, 1, 0, 1], "one integer or string for each image"),
        ((4, 5), [0.0, 1.0, 0.0, 1.0], "must be integers"),
        ((2, 4, 5, 5), [[0, 1, 0, 1]] * 2, "Flatten"),
        ((0, 5), [], "empty"),
        ((svm.MAX_IMAGES + 2, 1), [0, 1] * (svm.MAX_IMAGES // 2 + 1), "past the limit"),
    ],
    ids=range(7),
)
def test_bad_support_sets_are_named(shape, labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        embed(torch.randn(shape), labels)


def test_a_criterion_must_be_differentiable():
    with pytest.raises(ValueError, match="differentiable"):
        MATEEmbedder(lambda x, y: y.sum())(torch.randn(2, 3), [0, 1])


def test_the_core_imports_nothing_heavy():
    code = """
import sys, torch, mate_plugin
mate_plugin.MATEEmbedder()(torch.randn(2, 3), [0, 1])
print({"cvxpy", "cvxpylayers", "torch._dynamo", "mate_plugin.reference"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "form", [list, np.array, lambda y: np.array(y, "S"), lambda y: np.array(y, object)]
)
def test_labels_may_be_strings(form):
    features = torch.randn(4, 5)
    assert_close(
        embed(features, form(["b", "a", "a", "b"])), embed(features, np.array([1, 0, 0, 1])[::-1])
    )


def test_relevance_is_the_derivative_by_each_standardised_features_scale():
    features, labels = torch.randn(9, 5).double() * torch.arange(1, 6) + 7, torch.arange(9) % 3
    variance, targets = features.var(0, correction=0), torch.eye(3).double()[labels].T
    standard = (features - features.mean(0)) * 2 / (45 * (variance + 0.3 * variance.mean())).sqrt()

    def squared_weights(scales):
        return svm.svm_weights((scales * standard)[None], targets[None], 0.1, 1.0).square().sum()

    steps = 1e-5 * torch.eye(5).double()
    sizes = torch.stack([squared_weights(1 + s) - squared_weights(1 - s) for s in steps]).abs()
    assert_close(
        MATEEmbedder("relevance")(features, labels), sizes / sizes.mean(), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("seed", range(15))
def test_relevance_ignores_order_names_scale_and_what_all_images_share(seed):
    (features, labels), relevance = random_task(seed), MATEEmbedder("relevance")
    order, shift = torch.randperm(len(labels)), features.max() * torch.randn(features.shape[1])
    found = relevance((100 * features + shift)[order].float(), -labels[order])
    assert_close(found, relevance(features, labels).float(), atol=1e-3, rtol=1e-3)


def test_relevance_finds_the_feature_that_decides():
    features, labels = torch.randn(4, 20, 16), torch.arange(20).repeat(4, 1) % 2
    labels[3] = torch.arange(20) % 4
    features[range(4), :, range(4)] += 3 * labels
    assert MATEEmbedder("relevance")(features, labels).argmax(1).tolist() == [0, 1, 2, 3]


def test_relevance_of_equal_images_is_zero_with_a_finite_gradient():
    features = torch.rand(5).expand(6, 5).clone().requires_grad_()
    embedding = MATEEmbedder("relevance")(features, [0, 1, 2] * 2)
    assert (
        not embedding.any() and torch.autograd.grad(embedding.sum(), features)[0].isfinite().all()
    )
