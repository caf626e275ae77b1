import copy
import random

import pytest
import torch
from oracle import Net, episode, trained
from torch import nn
from torch.testing import assert_close

from mate_plugin import DualBatchNorm, wrap_backbone


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("tasks", [None, 2])
@pytest.mark.parametrize("size", [8, 32])
def test_outputs(training, tasks, size):
    backbone = Net().double()
    support, labels, query = episode(tasks, size)
    backbone(torch.randn(4, 3, 8, 8).double() + 1)  # statistics of its own
    plain = copy.deepcopy(backbone.train(training))
    net = wrap_backbone(backbone, support.flatten(0, -4))
    expected = plain(query.flatten(0, -4)).view(*query.shape[:-3], -1)
    assert torch.equal(net(query), expected)
    assert_close(net(query, task=net.embed_task(support, labels)), expected, atol=1e-12, rtol=0)


class Restless(Net):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, images):
        self.calls += 1
        self.seen += 1
        return super().forward(images) + 0 * torch.rand(1) * random.random()


def test_state():
    backbone, images = Restless(), torch.randn(2, 3, 8, 8)
    backbone.blocks[0].eval().requires_grad_(False)

    def state():
        return (
            [m.training for m in backbone.modules()],
            [(id(p), p.requires_grad) for p in backbone.parameters()],
            {key: value.tolist() for key, value in backbone.state_dict().items()},
            (backbone.calls, torch.get_rng_state().tolist(), random.getstate()),
            [len(m._forward_pre_hooks) for m in backbone.modules()],
        )

    before = state()
    net = wrap_backbone(backbone, images)
    assert state() == before
    assert {id(p) for p in net.parameters()} >= {id(p) for p in backbone.parameters()}
    assert net.unwrap() is backbone


def test_counters_advance_in_conditioned_calls():
    net, (support, labels, query) = trained(Restless()), episode()
    net(query, support_images=support, support_labels=labels)
    assert net.calls == net.seen == 3


def test_every_parameter_exists_at_once_and_learns():
    net, (support, labels, query) = trained(), episode(2)
    before = dict(net.named_parameters())
    net(query, support_images=support, support_labels=labels).query.square().sum().backward()
    assert dict(net.named_parameters()).keys() == before.keys()
    assert all(p.grad.norm() > 0 and p.dtype == torch.float64 for p in net.adapter_parameters())


def test_each_pass_updates_its_own_statistics():
    net, (support, labels, query) = trained(), episode()
    net(query, support_images=support, support_labels=labels)
    duals = [m for m in net.modules() if isinstance(m, DualBatchNorm)]
    assert [d.first for d in duals] == [net.bn, *(block.bn for block in net.blocks)]
    assert {
        (int(d.first.num_batches_tracked), int(d.second.num_batches_tracked)) for d in duals
    } == {(1, 1 + 2)}  # the second goes on from the first's


def test_a_frozen_backbone_stays_frozen():
    net, (support, labels, query) = trained(freeze_backbone=True), episode(2)
    backbone = net.bn.weight, copy.deepcopy(net.state_dict())
    host = nn.Sequential(net).train()
    optimizer = torch.optim.AdamW(host.parameters(), lr=0.1)
    net(query, support_images=support, support_labels=labels).query.square().sum().backward()
    optimizer.step()
    changed = {k for k, v in net.state_dict().items() if not torch.equal(v, backbone[1][k])}
    assert changed and all(key.startswith("mate.") and "running" not in key for key in changed)
    assert not backbone[0].requires_grad
    assert not any(p.requires_grad for p in net.requires_grad_().unwrap().parameters())


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_training_does_not_depend_on_the_scale_of_the_features(optimizer):
    results = []
    for scale in (1e-3, 1e3):
        torch.manual_seed(0)
        backbone = Net().double()
        backbone.gain.data.fill_(scale)
        net = wrap_backbone(backbone, episode()[0], freeze_backbone=True, attention="uniform")
        steps = optimizer(net.parameters(), lr=0.01)
        for _ in range(5):
            support, labels, query = episode(2)
            features = net(query, support_images=support, support_labels=labels).query / scale
            steps.zero_grad()
            features.square().mean().backward()
            steps.step()
        results.append(features)
    assert_close(*results)
