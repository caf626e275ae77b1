import copy

import pytest
import torch
from oracle import Net, clone, episode, fit, outputs
from torch import nn
from torch.testing import assert_close

from mate_plugin import Task, load_adapter, wrap_backbone


def frozen():
    torch.manual_seed(0)
    return wrap_backbone(Net().double(), episode()[0], freeze_backbone=True)


def in_two_calls(net, support, labels, query):
    with torch.no_grad():
        task = Task(net.embed_task(support, labels).embedding)
    return net(query, task=task) + 0 * net(support, task=task).sum()


@pytest.mark.parametrize(
    ("training", "call"),
    [
        (False, None),
        (True, in_two_calls),
        (True, lambda net, *batch: in_two_calls(clone(net), *batch)),
        (True, lambda net, *batch: in_two_calls(torch.compile(net, backend="aot_eager"), *batch)),
        (
            True,
            lambda net, *batch: torch.stack(
                [in_two_calls(clone(net), *one) for one in zip(*batch, strict=True)]
            ),
        ),
    ],
    ids=["eval mode", "two calls", "clones", "compiled", "a clone a task"],
)
def test_a_frozen_model_trains_alike_in_every_way(training, call):
    expected, net = fit(frozen().train()), frozen().train(training)
    kept = net.state_dict()
    fit(net, call)
    assert net.mate.conditioner.count == 5
    kept.pop("mate.conditioner.noted"), kept.pop("mate.conditioner.sums")  # which count calls
    assert_close(kept, {key: expected.state_dict()[key] for key in kept})


def test_training_through_autograd_grad_and_resuming_from_a_state_dict():
    expected, net = fit(frozen(), optimizer=torch.optim.SGD), frozen()
    torch.manual_seed(2)
    for batch in [episode(2) for _ in range(6)]:
        state, net = net.state_dict(), frozen()
        net.load_state_dict(state)
        loss = (in_two_calls(net, *batch) - 1).square().mean()
        parameters = list(net.adapter_parameters())
        for parameter, slope in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.data -= 0.01 * slope
    assert_close(outputs(net), outputs(expected))


@pytest.mark.parametrize("training", [True, False])
def test_using_a_loaded_adapter_does_not_move_it(tmp_path, training):
    fit(source := frozen())
    in_two_calls(source, *episode(2)).sum().backward()  # by which its last step has counted
    source.save_adapter(tmp_path / "adapter")
    net = load_adapter(frozen().unwrap(), episode()[0], tmp_path / "adapter").train(training)
    for _ in range(3):
        support, labels, query = episode(2)
        with torch.no_grad():
            in_two_calls(net, support, labels, query)
        in_two_calls(net, support, labels, query).sum().backward()  # as for a saliency map
        adapted = clone(net)  # as MAML does on a test task
        loss = in_two_calls(adapted, support, labels, query).sum()
        torch.autograd.grad(loss, list(adapted.adapter_parameters()))
    assert torch.equal(outputs(net), outputs(source))


def test_nothing_unfreezes_a_frozen_backbone():
    net = frozen()
    before = copy.deepcopy(net.unwrap().state_dict())
    for module in (*net.requires_grad_().modules(), net.unwrap()):
        module.train()
    net.conditioned(Task(torch.ones(24))).requires_grad_()
    assert_close(fit(net).unwrap().state_dict(), before, rtol=0, atol=0)


def test_a_plain_checkpoint_keeps_a_trained_adapter_until_it_is_reset():
    net = fit(frozen())
    before = outputs(net)
    net.load_state_dict(net.unwrap().state_dict())
    assert torch.equal(outputs(net), before)
    net.reset_adapter()
    assert_close(outputs(net), outputs(frozen()))
    assert fit(net).mate.film.generators.groups[0].hidden_weight.grad.any()


def test_a_forgotten_task_is_an_error_once_it_matters():
    class WithHead(Net):
        def head(self, features):
            return 2 * features

        def encode(self, batch):
            return self(torch.stack(batch["images"]))

    images = episode()[2]
    net = wrap_backbone(backbone := WithHead().double(), images).eval()
    calls = (net, net.forward, net.forward_features, nn.Sequential(net))
    calls += (lambda x: net.encode({"images": list(x)}),)
    assert torch.equal(net(images), backbone(images)) and all(c(images).any() for c in calls)
    fit(net)
    for call in (*calls, wrap_backbone(backbone, images, fusion="concat")):
        with pytest.raises(TypeError, match="has no task"):
            call(images)
    assert torch.equal(net(images, task=None), backbone(images))
    assert torch.equal(net.head(images), 2 * images)
    task = net.embed_task(*episode()[:2])
    expected = net.specialize(task).forward_features(images)
    assert_close(net.forward_features(images, task=task), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.parametrize("converted", [False, True])
def test_half_precision_keeps_small_scales(dtype, norm, tasks, converted):
    images = torch.randn(tasks, 4096, 8)
    net = wrap_backbone(norm(8), images[0]) if converted else None
    net = net.to(dtype) if converted else wrap_backbone(norm(8).to(dtype), images[0].to(dtype))
    assert {p.dtype for p in net.adapter_parameters()} == {torch.float32}
    net.mate.film.generators.anchor.data[..., :8] = 3e-3  # 1 + a is 1 in bfloat16
    task, images = Task(torch.ones(tasks, 8)), images.to(dtype)
    found, plain = net.eval()(images, task=task), net(images, task=None)
    assert found.dtype == dtype
    assert 1.001 < found.float().abs().sum() / plain.float().abs().sum() < 1.005
