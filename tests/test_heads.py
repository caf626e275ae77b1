import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mate_plugin.heads import MetaOptNetHead, ProtoNetHead, R2D2Head

every_head = pytest.mark.parametrize(
    "head", [MetaOptNetHead(), MetaOptNetHead().eval(), ProtoNetHead(), R2D2Head()]
)
LABELS = torch.tensor([9, -4, 9, 2, 9, 2])


def test_protonet_is_minus_the_mean_squared_distance():
    query, support = 1000 + torch.randn(3, 8), 1000 + torch.randn(6, 8)
    means = torch.stack([support[label == LABELS].double().mean(0) for label in (-4, 2, 9)])
    expected = -(query[:, None] - means).square().mean(2)
    assert_close(ProtoNetHead()(query, support, LABELS), expected.float(), atol=1e-3, rtol=1e-3)


def test_metaoptnet_stops_early_in_eval_mode_unless_told_not_to():
    inputs = torch.randn(3, 8), torch.randn(6, 8), LABELS
    assert torch.equal(
        MetaOptNetHead(eval_iterations=None).eval()(*inputs), MetaOptNetHead()(*inputs)
    )
    assert not torch.allclose(
        MetaOptNetHead().eval()(*inputs), MetaOptNetHead()(*inputs), atol=1e-3
    )


def test_r2d2_is_ridge_regression():
    query, support = torch.randn(3, 8), torch.randn(6, 8)
    one_hot = (LABELS[:, None] == torch.tensor([-4, 2, 9])).float()
    weights = torch.linalg.solve(support.T @ support + 50 * torch.eye(8), support.T @ one_hot)
    assert_close(R2D2Head()(query, support, LABELS), query @ weights)


@every_head
def test_columns_are_in_sorted_label_order(head):
    centres = 5 * torch.randn(3, 40)
    support = centres[[2, 0, 2, 1, 2, 1]] + torch.randn(6, 40)
    assert head(centres, support, LABELS).argmax(1).tolist() == [0, 1, 2]


@every_head
def test_a_batch_equals_its_tasks_and_autocast_changes_nothing(head):
    query, support = torch.randn(2, 3, 8), torch.randn(2, 6, 8)
    labels = torch.stack([LABELS, LABELS.flip(0) + 100])
    with torch.autocast("cpu"):
        together = head(query, support, labels)
    alone = [head(*task) for task in zip(query, support, labels, strict=True)]
    assert_close(together, torch.stack(alone))


@every_head
def test_gradients_reach_features_and_scale(head):
    query, support = torch.randn(3, 8, requires_grad=True), torch.randn(6, 8, requires_grad=True)
    loss = head(query, support, LABELS).square().sum()
    assert all(g.norm() > 0 for g in torch.autograd.grad(loss, [query, support, head.scale]))


@every_head
def test_bad_input_is_named(head):
    query, support = torch.randn(3, 8), torch.randn(6, 8)
    with pytest.raises(ValueError, match="query features are not finite"):
        head(query / 0, support, LABELS)
    with pytest.raises(ValueError, match="support features are not finite"):
        head(query, support / 0, LABELS)
    with pytest.raises(ValueError, match="must agree"):
        head(query[:, :7], support, LABELS)
    with pytest.raises(ValueError, match="different numbers of classes"):
        head(query.expand(2, 3, 8), support.expand(2, 6, 8), torch.stack([LABELS, LABELS % 2]))


@every_head
def test_a_fitted_head_is_the_call_and_exports(head):
    query, support = torch.randn(2, 3, 8), torch.randn(2, 6, 8)
    names = ["dog", "ant", "dog", "cat", "dog", "cat"]
    expected = head(query, support, torch.stack([LABELS, LABELS]))
    assert_close(head.fit(support, [names, names])(query), expected)
    with torch.no_grad():
        fitted = head.fit(support[0], np.array(names))
    assert fitted.classes == ["ant", "cat", "dog"]
    assert_close(torch.export.export(fitted, (query[0],)).module()(query[0]), expected[0])
