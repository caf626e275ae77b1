"""FiLM goes on the right axis and rows of each norm, and folds into it."""

import copy
import subprocess
import sys

import pytest
import torch
from oracle import episode, perturb, trained
from timm import layers
from torch import nn
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d

from mate_plugin import Task, wrap_backbone

C = 4  # every axis has this size, so that shapes cannot tell them apart


class Around(nn.Module):
    """`norm` between a rearrangement of (B, C, C, C) and its inverse."""

    def __init__(self, norm, into=None, back=None):
        super().__init__()
        self.mix, self.norm = nn.Conv2d(C, C, 1), norm
        self.into, self.back = into or (lambda x: x), back or (lambda x: x)

    def forward(self, x):
        return self.back(self.norm(self.into(self.mix(x)))).reshape(len(x), C, -1)


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(2 * x)


class HandWritten(nn.Module):
    """Known as a norm by its name alone."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.ones(C, 1, 1)),
            nn.Parameter(torch.zeros(C, 1, 1)),
        )

    def forward(self, x):
        return (x - x.mean(1, keepdim=True)) * self.weight + self.bias


class Nested(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(C)
        self.inner = nn.BatchNorm2d(C)

    def forward(self, x):
        return super().forward(self.inner(x))


HandWritten.__name__ = "ChannelNorm"
LAST = (lambda x: x.movedim(1, -1), lambda x: x.movedim(-1, 1))
NORMS = {
    "2d": lambda: Around(nn.BatchNorm2d(C, eps=0.1, momentum=None)),
    "1d": lambda: Around(nn.BatchNorm1d(C), lambda x: x.flatten(2)),
    "3d": lambda: Around(nn.BatchNorm3d(C), lambda x: x[..., None]),
    "sync": lambda: Around(nn.SyncBatchNorm(C)),
    "lazy": lambda: Around(nn.LazyBatchNorm2d()),
    "no affine": lambda: Around(nn.BatchNorm2d(C, affine=False)),
    "no statistics": lambda: Around(nn.BatchNorm2d(C, track_running_stats=False)),
    "batch × tokens": lambda: Around(
        nn.BatchNorm1d(C), lambda x: x.movedim(1, -1).reshape(-1, C), lambda x: x.view(-1, 16, C).mT
    ),
    "tokens × batch": lambda: Around(
        nn.BatchNorm1d(C),
        lambda x: x.permute(2, 3, 0, 1).reshape(-1, C),
        lambda x: x.view(16, -1, C).permute(1, 2, 0),
    ),
    "sequence first": lambda: Around(
        nn.LayerNorm(C), lambda x: x.flatten(2).permute(2, 0, 1), lambda x: x.permute(1, 2, 0)
    ),
    "subclass": lambda: Around(Doubling(C)),
    "nested": lambda: Around(Nested()),
    "frozen": lambda: Around(FrozenBatchNorm2d(C)),
    "group": lambda: Around(nn.GroupNorm(2, C)),
    "instance": lambda: Around(nn.InstanceNorm2d(C)),
    "layer": lambda: Around(nn.LayerNorm(C), *LAST),
    "layer, no affine": lambda: Around(nn.LayerNorm(C, elementwise_affine=False), *LAST),
    "layer over a map": lambda: Around(nn.LayerNorm((C, C, C))),
    "rms": lambda: Around(nn.RMSNorm(C), *LAST),
    "channels first": lambda: Around(layers.LayerNorm2d(C)),
    "channels first, no affine": lambda: Around(layers.LayerNorm2d(C, affine=False)),
    "hand-written": lambda: Around(HandWritten()),
    "fused": lambda: Around(layers.BatchNormAct2d(C)),
    "fused group": lambda: Around(layers.GroupNormAct(C, 2)),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("tasks", "rows"), [(1, 4), (2, 2), (2, 300)])
@pytest.mark.parametrize("kind", NORMS)
def test_film_is_a_scale_and_shift_for_each_task_and_channel(kind, tasks, rows, training):
    backbone, images = NORMS[kind]().double(), torch.randn(tasks, rows, C, C, C).double()
    net = wrap_backbone(backbone, torch.zeros(1, C, C, C).double()).train(training)
    for parameter in net.mate.film.generators.parameters():
        parameter.data.normal_(std=0.1)
    task = Task(torch.randn(tasks, 64).double())
    ((scale, shift),) = net.mate.values(task).by_layer()
    plain = copy.deepcopy(backbone)
    plain.norm.act = nn.Identity()
    expected = plain(images.flatten(0, 1)).unflatten(0, (tasks, rows)) * scale[:, None, :, None]
    expected = expected if kind == "rms" else expected + shift[:, None, :, None]
    expected = expected.relu() if "fused" in kind else expected
    found = net(images, task=task)
    assert_close(found, expected)
    generators = list(net.mate.film.generators.parameters())
    assert_close(*(torch.autograd.grad(y.sin().sum(), generators) for y in (found, expected)))
    assert_close(net.specialize(task[0])(images[0]), net.eval()(images[0], task=task[0]))


@pytest.mark.parametrize(("tasks", "rows"), [(1, 50), (2, 50), (2, 300)])
@pytest.mark.parametrize("kind", ["2d", "group", "layer", "channels first"])
def test_film_stores_no_further_activations(kind, tasks, rows):
    images = torch.randn(tasks, rows, C, C, C)
    net, stored = wrap_backbone(NORMS[kind](), images[0]), []
    for task in (None, Task(torch.randn(tasks, 64))):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            net(images, task=task)
        storages = [t.untyped_storage() for t in saved if t.numel() >= images.numel() // tasks]
        stored.append(sum({s.data_ptr(): s.nbytes() for s in storages}.values()))
    assert 0 < stored[1] <= stored[0]


def test_names_and_calls_that_are_not_one_to_one():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.alias = self.twice = nn.BatchNorm1d(C)
            self.never, self.aux, self.queries = (nn.BatchNorm1d(C) for _ in range(3))
            self.learned = nn.Parameter(torch.randn(2, C))

        def forward(self, x):
            x = self.twice(self.twice(x).sin()) + self.queries(self.learned).sum()
            return self.aux(x) if self.training else x

    images = torch.randn(2, 3, C)
    net = perturb(wrap_backbone(Odd(), images[0])).eval()
    assert [site.paths for site in net.mate.film.sites] == [("alias", "twice")]
    task = net.embed_task(images, [[0, 1, 1]] * 2)
    plain = net.specialize(task[1])
    assert plain.alias is plain.twice
    assert_close(net(images, task=task)[1], plain(images[1]))
    assert not torch.allclose(net.train()(images, task=task), net(images, task=None))


def test_rows_in_an_order_that_cannot_be_followed_take_one_task_at_a_time():
    def into(x):  # 2 × batch × 2
        return x.view(len(x), 2, 2, -1, C).transpose(0, 1).reshape(-1, C, C)

    backbone = Around(nn.BatchNorm1d(C), into, lambda x: x.view(2, -1, 32).transpose(0, 1))
    images = torch.randn(2, 3, C, C, C)
    net = perturb(wrap_backbone(backbone, images[0]))
    task = net.embed_task(images, [[0, 1, 1]] * 2)
    with pytest.raises(ValueError, match=r"'norm'.*one task at a time"):
        net(images, task=task)
    assert_close(net.eval()(images[0], task=task[0]), net.specialize(task[0])(images[0]))


def test_a_norm_that_cannot_absorb_film_says_so():
    class WithActivation(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).tanh()

    images = torch.randn(2, 3, C, C, C)
    net = perturb(wrap_backbone(Around(WithActivation(C)), images[0])).eval()
    task = net.embed_task(images, [[0, 1, 1]] * 2)
    assert_close(net(images, task=task)[1], net(images[1], task=task[1]))
    with pytest.raises(ValueError, match="cannot be folded into 'norm'"):
        net.specialize(task[0])


def test_the_transformer_fast_path_does_not_skip_film():
    backbone, tokens = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(4, 3, 8)
    net = perturb(wrap_backbone(backbone, tokens)).eval()
    task = net.embed_task(tokens, [0, 0, 1, 1])
    expected = net(tokens, task=task)
    with torch.no_grad():
        assert_close(net(tokens, task=task), expected)


def test_a_specialized_model_exports_and_needs_no_library(tmp_path):
    import onnxruntime

    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    net, (support, labels, query) = trained(backbone, torch.float32), episode(dtype=torch.float32)
    net(query, support_images=support, support_labels=labels)
    task = net.eval().embed_task(support, labels)
    before, plain, expected = (
        net(query, task=None),
        net.specialize(task),
        net(query, task=task).detach(),
    )
    assert (
        type(plain) is nn.Sequential and plain.state_dict().keys() == backbone.state_dict().keys()
    )
    assert torch.equal(net(query, task=None), before) and not torch.allclose(before, expected)
    assert_close(torch.export.export(plain, (query,)).module()(query), expected)
    assert_close(
        torch.export.export(net, (query,), {"task": task.detach()}).module()(query, task=task),
        expected,
    )

    model = torch.onnx.export(plain, (query,), input_names=["x"]).model_proto.SerializeToString()
    (found,) = onnxruntime.InferenceSession(model).run(None, {"x": query.numpy()})
    assert_close(torch.from_numpy(found), expected, atol=1e-5, rtol=1e-4)

    torch.save((plain, query, expected), tmp_path / "plain.pt")
    code = """
import sys, torch
sys.modules["mate_plugin"] = None
plain, query, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(plain(query), expected)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "plain.pt"], check=True)
