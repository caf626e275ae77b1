import copy
import warnings

import pytest
import timm
import torch
from commands import accuracy, train
from oracle import Net, conditioned, episode, gradients, perturb, reference_copy, trained
from torch.testing import assert_close

from mate_plugin import FewShotClassifier, MATEEmbedder, wrap_backbone
from mate_plugin.film import layer
from mate_plugin.reference import Conv4
from mate_plugin.reference.cli import main
from mate_plugin.reference.settings import HEADS
from mate_plugin.reference.training.folder import RunFolder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize(("ways", "width", "scale"), [(5, 640, 1), (5, 8, 300), (100, 256, 1)])
def test_the_embedding_equals_the_cpus(ways, width, scale):
    features, labels = scale * torch.randn(2, 5 * ways, width), torch.arange(ways).repeat(2, 5)
    with torch.autocast("cuda"):
        found = MATEEmbedder()(features.cuda(), labels.cuda())
    expected = MATEEmbedder()(features.double(), labels)
    assert found.is_cuda and (found.cpu() - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", HEADS)
def test_heads_equal_the_cpus(name, training):
    features, labels, results = torch.randn(2, 10, 64).double(), torch.arange(5).repeat(2, 2), []
    for device in ("cpu", "cuda"):
        x = features.to(device, copy=True).requires_grad_()
        logits = HEADS[name]().to(device).train(training)(x.flip(2), x, labels)
        results.append((logits, *torch.autograd.grad(logits.square().sum(), x)))
    assert_close(*results, check_device=False)


@pytest.mark.parametrize("way", ["plain", "reentrant", "compiled", "data parallel"])
def test_an_episode_equals_the_oracle(way):
    net = trained(Net(True if way == "reentrant" else None)).eval()
    oracle, (support, labels, query) = reference_copy(net), episode(2)
    model = {"compiled": torch.compile, "data parallel": torch.nn.DataParallel}.get(
        way, lambda m: m
    )
    found = model(net.cuda())(
        query.cuda(), support_images=support.cuda(), support_labels=labels
    ).query
    expected = conditioned(oracle, query, oracle.embed_task(support, labels))
    found.sin().sum().backward()
    expected.sin().sum().backward()
    assert_close((found, gradients(net)), (expected, gradients(oracle)), check_device=False)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("dtype", "error"), [(None, 1e-2), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("worth_a_call", [0, 2**30])
def test_large_tasks_equal_the_oracle(monkeypatch, worth_a_call, dtype, error, training, layout):
    monkeypatch.setitem(layer._ENTRIES_WORTH_A_CALL, "other", worth_a_call)
    net = trained(Net(width=16), torch.float32).train(training)
    oracle, (support, labels, query) = reference_copy(net), episode(3, 32)
    task = oracle.eval().embed_task(support, labels).detach()
    oracle.train(training)
    with torch.autocast("cuda", dtype, enabled=bool(dtype)):
        found = net.to("cuda", memory_format=layout)(query.float().cuda(), task=task)
    expected, results = conditioned(oracle, query, task), []
    for model, features in ((net, found), (oracle, expected)):
        features.float().sin().sum().backward()
        for_all = torch.cat([gradient.flatten() for gradient in gradients(model).values()])
        results.append((features.cpu(), for_all.cpu()))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < error * theirs.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["resnet18", "test_efficientnet", "test_convnext", "test_vit"])
def test_real_backbones_are_unchanged_and_then_learn(name, dtype):
    backbone = timm.create_model(name, num_classes=0).to("cuda", dtype).eval()
    support, labels, query = (part.cuda() for part in episode(2, 160, dtype))
    net = wrap_backbone(backbone, support[0])
    found = net(query, support_images=support, support_labels=labels).query.flatten(0, 1).float()
    expected = backbone(query.flatten(0, 1)).float()
    assert (found - expected).norm() <= 2e-2 * expected.norm()
    net.train()(query, support_images=support, support_labels=labels).query.sin().sum().backward()
    gradient = net.mate.film.generators.anchor.grad
    assert gradient.isfinite().all() and gradient.any()
    task = perturb(net, 0.02).eval().embed_task(support[0], labels[0])
    found, expected = net.specialize(task)(query[0]).float(), net(query[0], task=task).float()
    assert (found - expected).norm() <= 5e-2 * expected.norm()


@pytest.mark.parametrize(("tasks", "way", "shot"), [(1, 5, 1), (8, 5, 5), (4, 20, 5), (1, 50, 5)])
def test_few_waits_for_the_device(tasks, way, shot):
    images = torch.randn(tasks, way * shot, 3, 32, 32).cuda()
    labels = torch.arange(way).repeat(tasks, shot).cuda()
    net = wrap_backbone(Conv4().cuda(), images[0])
    net.embed_task(images, labels)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            net.embed_task(images, labels)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchron" in str(w.message)]
    assert 1 <= len(waits) <= 5, waits


@pytest.mark.parametrize(("name", "size"), [("resnet18", 96), ("test_vit", 160)])
def test_the_same_inputs_give_the_same_refined_task(name, size):
    support, labels, _ = (part.cuda() for part in episode(size=size, dtype=torch.float32))
    net = wrap_backbone(timm.create_model(name, num_classes=0).cuda().eval(), support)
    task = net.embed_task(support, labels)
    first, second = (net.refine(task, support, labels).film.tensor for _ in range(2))
    assert first.any() and torch.equal(first, second)


def test_a_classifier_moves_between_devices(tmp_path):
    backbone, (support, labels, query) = Net().eval(), episode(dtype=torch.float32)
    fitted = FewShotClassifier(copy.deepcopy(backbone).cuda()).fit(support, labels)
    fitted.save(tmp_path / "classifier")
    on_the_cpu = FewShotClassifier(backbone).load(tmp_path / "classifier")
    assert_close(fitted.predict_proba(query), on_the_cpu.predict_proba(query), atol=2e-2, rtol=0)


@pytest.mark.parametrize("suffix", ["", ":baseline", ":other-task", ":refined"])
def test_a_run_scores_alike_on_both_devices(data, tmp_path, capsys, suffix):
    train(data, tmp_path)
    scores = [accuracy(capsys, f"{tmp_path}{suffix}", f"--device {d}") for d in ("cuda", "cpu")]
    assert scores[0] == pytest.approx(scores[1], abs=3)


@pytest.mark.parametrize("chunk_size", [4, 32])
def test_refinement_equals_the_cpus(chunk_size):
    net, (support, labels, _), results = trained().eval(), episode(), []
    for device in ("cpu", "cuda"):
        net, images, state = net.to(device), support.to(device), torch.cuda.get_rng_state()
        task = net.refine(net.embed_task(images, labels), images, labels, chunk_size=chunk_size)
        assert torch.equal(torch.cuda.get_rng_state(), state)
        results.append(task.film.tensor)
    assert_close(*results, check_device=False, atol=1e-2, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_training(data, tmp_path, precision):
    main(f"train --data {data} --out {tmp_path} --steps 30 --precision {precision}".split())
    assert RunFolder(tmp_path).metrics()[-1]["val_accuracy"] > 30


def test_training_with_the_options_beyond_the_recipes(data, tmp_path):
    options = f"train --data {data} --steps 30 --rotations --centred --third-block".split()
    main([*options, "--variant", "baseline", "--out", str(tmp_path / "teacher")])
    main([*options, "--teacher", str(tmp_path / "teacher"), "--out", str(tmp_path / "student")])
    assert RunFolder(tmp_path / "student").metrics()[-1]["val_accuracy"] > 30
