"""Run by test_devices.py in a process of its own. With -s it prints the numbers of waits."""

import copy

import numpy as np
import pytest
import torch
from oracle import Net, episode, gradients, perturb
from second_device import DEVICE, second_device, waits
from torch.testing import assert_close

from mate_plugin import load_adapter, wrap_backbone
from mate_plugin.reference import Conv4, Episodes, Split
from mate_plugin.reference.network import plain_network, wrap_for_final_stage
from mate_plugin.reference.settings import HEADS, Settings
from mate_plugin.reference.training.step import TrainingStep
from mate_plugin.reference.training.world import World

LIKE_CUDA_AND_MPS = pytest.mark.parametrize("has_float64", [True, False])


def test_the_stand_in_refuses_mixed_devices_and_counts():
    with second_device():
        x = torch.ones(2).to(DEVICE)
        assert waits(lambda: (bool(x.any()), x.cpu(), x + 1)) == 2
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(2)


@LIKE_CUDA_AND_MPS
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(("tasks", "size"), [(1, 8), (3, 8), (2, 32)])
def test_two_training_steps_equal_the_cpus(tasks, size, head, has_float64):
    backbone, results = Net(), []
    batches = [episode(tasks, size, torch.float32) for _ in range(2)]
    with second_device(has_float64):
        for device in ("cpu", DEVICE):
            torch.manual_seed(0)
            net = wrap_backbone(copy.deepcopy(backbone).to(device), batches[0][0][0].to(device))
            optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
            for batch in batches:
                support, labels, query = (part.to(device) for part in batch)
                found = net(query, support_images=support, support_labels=labels)
                logits = HEADS[head]().to(device)(found.query, found.support, labels)
                (logits[..., 0].sin().mean() + net.film_penalty(found.task)).backward()
                optimizer.step()
            results.append({k: v.cpu() for k, v in (net.state_dict() | gradients(net)).items()})
    assert_close(*results, atol=1e-3, rtol=1e-3)


@LIKE_CUDA_AND_MPS
def test_tasks_and_features_may_be_on_the_cpu(has_float64, tmp_path):
    support, labels, query = episode(2, dtype=torch.float32)
    near = perturb(wrap_backbone(Net(), support[0])).eval()
    task, features = near.embed_task(support, labels), near(support, task=None)
    expected = near(query, task=task)
    near.save_adapter(tmp_path / "adapter")
    with second_device(has_float64):
        query = query.to(DEVICE)
        net = load_adapter(copy.deepcopy(near.unwrap()).to(DEVICE), query[0], tmp_path / "adapter")
        net.save_adapter(tmp_path / "again")
        found = [
            net(query, task=task),
            net(query, task=net.embed_features(features, labels)),
            net(query, task=task.to(DEVICE)[[0, 1]]),
            net(query, task=task[torch.arange(2).to(DEVICE)]),
            torch.stack([net.specialize(task[t])(query[t]) for t in range(2)]),
        ]
        assert_close([one.cpu() for one in found], [expected] * 5)
        assert_close(net.film_penalty(task).cpu(), near.film_penalty(task))
        for head in HEADS.values():
            logits = head()(expected, features, labels)
            assert_close(
                head().to(DEVICE)(found[0], features, labels).cpu(), logits, atol=1e-4, rtol=1e-4
            )
            fitted = head().fit(features.to(DEVICE), labels)
            assert_close(fitted(found[0]).cpu(), logits, atol=1e-4, rtol=1e-4)


@LIKE_CUDA_AND_MPS
@pytest.mark.parametrize("chunk_size", [4, 32])
def test_refinement_equals_the_cpus(chunk_size, has_float64, monkeypatch):
    monkeypatch.setattr("mate_plugin._torch.precision.has_fast_bfloat16", lambda device: False)
    backbone, (support, labels, _), results = Net().eval(), episode(dtype=torch.float32), []
    with second_device(has_float64):
        for device in ("cpu", DEVICE):
            images = support.to(device)
            net = wrap_backbone(copy.deepcopy(backbone).to(device), images)
            task = net.embed_task(images, labels)
            task = net.refine(task, images, labels, steps=3, chunk_size=chunk_size)
            results.append(task.film.tensor.cpu())
    assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("tasks", "way", "shot"),
    [(1, 5, 1), (8, 5, 5), (4, 20, 1), (4, 20, 5), (1, 20, 20), (1, 50, 5)],
)
def test_few_waits_for_the_device(tasks, way, shot):
    with second_device():
        images = torch.randn(tasks, way * shot, 3, 32, 32).to(DEVICE)
        labels = torch.arange(way).repeat(tasks, shot).to(DEVICE)
        net = wrap_backbone(Conv4().to(DEVICE), images[0])
        count = waits(net.embed_task, images, labels)
        print(f"\n{tasks} tasks, {way}-way {shot}-shot: embed_task waits {count} times")
        assert count <= 5
        task = net.embed_task(images[:, :10], labels[:, :10])
        assert waits(lambda: net(images[:, :10], task=task).sum().backward()) == 0


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_the_trainers_step(recipe):
    pixels = np.random.default_rng(0).integers(256, size=(20, 16, 16, 3), dtype=np.uint8)
    split = Split(pixels, np.arange(5).repeat(4), tuple("abcde"))
    settings = Settings(recipe=recipe, episodes=2, image_size=16, backbone="conv4")
    with second_device():
        network, source = (
            plain_network(settings).to(DEVICE),
            Episodes(split, 5, 2, 2, device=DEVICE),
        )
        wrap_for_final_stage(network, settings)
        before = network.net.mate.film.generators.anchor.cpu()

        def draw(rng, count):
            return source.batch(rng, count, augment=True)

        loss = TrainingStep(network, settings.stages()[-1], draw, 0, World(DEVICE)).step(0)
        assert loss.cpu().isfinite().all()
        assert not torch.equal(network.net.mate.film.generators.anchor.cpu(), before)
