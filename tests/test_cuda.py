import pytest
import torch
from oracle import Net, conditioned, episode, gradients, reference_copy, trained
from torch.testing import assert_close

from mate_plugin import MATEEmbedder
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
