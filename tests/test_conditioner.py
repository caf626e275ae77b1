import pytest
import torch
from oracle import episode, trained
from torch.nn.functional import cosine_similarity, normalize

from mate_plugin.adapter import conditioner as conditioning
from mate_plugin.presets import PRESETS


def tasks(count, contrast):
    """Embeddings far from the origin, of two kinds that differ along the first feature."""
    embeddings = 5 + 0.3 * torch.randn(count, 200)
    embeddings[:, 0] += contrast * (2 * torch.randint(2, (count,)) - 1)
    return embeddings


def observe(c, embeddings):
    """As one training step does."""
    statistics = (c.mean, c.projection, c.count, c.last, c.noted, c.sums)
    conditioning.observe(embeddings, c.last + 1, *statistics)


def fitted(embeddings, batch):
    conditioner = conditioning.Conditioner(embeddings.shape[1], PRESETS["default"])
    for some in embeddings.split(batch):
        observe(conditioner, some)
    return conditioner


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_it_finds_the_leading_component_and_its_share(batch, scale):
    embeddings = scale * tasks(800, contrast=4)
    found = fitted(embeddings, batch).projection[0]
    unit = normalize(embeddings)
    _, values, directions = torch.linalg.svd(normalize(unit - unit.mean(0)), full_matrices=False)
    assert cosine_similarity(found, directions[0], 0).abs() > 0.98
    assert found.square().sum().item() == pytest.approx(values[0].item() ** 2 / 800, rel=0.15)


def test_tasks_of_one_kind_give_a_weak_input():
    mixed, alike = (
        fitted(tasks(800, contrast), 4)(tasks(100, contrast)).norm(dim=1).mean()
        for contrast in (4, 0)
    )
    assert alike < 0.1 * mixed


def test_a_component_keeps_its_sign():
    conditioner, probe = fitted(tasks(200, 4), 4), tasks(20, 4)
    signs = conditioner(probe)[:, 0].sign()
    for some in tasks(200, 4).split(1):
        observe(conditioner, some)
        assert torch.equal(conditioner(probe)[:, 0].sign(), signs)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_it_recovers_from_a_long_run_of_equal_tasks(value):
    conditioner = fitted(torch.full((500, 200), value), 1)
    assert conditioner(torch.full((1, 200), value)).abs().max() < 1e-4
    for some in tasks(6000, 4).split(4):
        observe(conditioner, some)
    assert normalize(conditioner.projection)[0, 0].abs() > 0.95


def test_training_goes_on_after_a_call_in_inference_mode():
    net, (support, labels, query) = trained(), episode(2)
    task = net.embed_task(support, labels)
    with torch.inference_mode():
        net.embed_task(support, labels)
    net(query, task=task).sum().backward()
    assert net.bn.weight.grad.any()
