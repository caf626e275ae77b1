"""The wrapped model as a host codebase meets it."""

from collections import namedtuple
from dataclasses import make_dataclass

import pytest
import torch
from oracle import Net, conditioned, episode, perturb, trained
from torch import nn
from torch.testing import assert_close

from mate_plugin import FiLMInjector, Task, wrap_backbone
from mate_plugin.reference import ResNet12


@pytest.fixture
def scene():
    net, (support, labels, query) = trained().eval(), episode(3)
    task = net.embed_task(support, labels)
    return net, task, query, conditioned(net, query, task)


def test_the_task_matters_and_other_queries_do_not(scene):
    net, task, query, expected = scene
    assert_close(net(query[1, 2:3], task=task[1]), expected[1, 2:3])
    assert (net(query[1], task=task[0]) - expected[1]).abs().max() > 1e-2


def test_every_layout_of_rows(scene):
    net, task, query, expected = scene
    assert_close(net(query[1:], task=task[1:]), expected[1:])
    assert_close(net(query.flip(0), task=task[[2, 1, 0]]), expected.flip(0))
    order, owner = torch.randperm(12), torch.arange(3).repeat_interleave(4)
    found = net(query.flatten(0, 1)[order], task=task[owner[order]].detach())
    assert_close(found, expected.flatten(0, 1)[order])


def test_rows_that_do_not_match_are_refused(scene):
    net, task, query, _ = scene
    with pytest.raises(ValueError, match=r"3 tasks for a flat batch of 12.*task\[index\]"):
        net(query.flatten(0, 1), task=task)
    with pytest.raises(ValueError, match=r"3 entries.*2 tasks"):
        net(query[:2], task=task)
    with pytest.raises(ValueError, match=r"2 entries.*4 rows"):
        net(query[0], task=task[[0, 1]])
    with pytest.raises(ValueError, match="wrapped for 24 features"):
        net(query[0], task=Task(torch.randn(5)))
    with pytest.raises(IndexError):
        task[[0, 3]]
    with pytest.raises(IndexError, match="one integer a row"):
        task[torch.tensor([True, False, True])]


def test_attributes_arguments_and_forward(scene):
    net, task, query, expected = scene
    assert_close(net.forward(query, 2.0, task=task), expected + 2)
    assert_close(net(images=query, offset=torch.ones(3, 4, 1), task=task), expected + 1)
    net.reentrant = False
    assert net.unwrap().reentrant is False and net.stem is net.unwrap().stem
    with pytest.raises(AttributeError, match="nothing"):
        _ = net.nothing


def test_a_stand_in_conditions_other_methods(scene):
    net, task, query, expected = scene
    stand_in = net.conditioned(task[0])
    assert_close(stand_in(query[0]), expected[0])
    maps = stand_in.forward_features(query[0])
    assert_close(nn.functional.adaptive_avg_pool2d(maps, 2).flatten(1), expected[0])
    x = stand_in.bn(stand_in.stem(query[0])).relu()
    for block in stand_in.blocks:
        x = block(x)
    assert_close(x, maps)
    assert stand_in.gain is net.gain


def test_wrapping_another_method():
    net, (support, labels, query) = trained(method="forward_features"), episode()
    assert net(query, support_images=support, support_labels=labels).query.shape == (4, 6, 8, 8)


@pytest.mark.parametrize("through", ["every module", "the backbone"])
def test_a_host_that_freezes_batch_norm_freezes_both(through):
    net, (support, labels, query) = trained(), episode()
    for module in (net if through == "every module" else net.unwrap()).modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
    net(query, support_images=support, support_labels=labels)
    assert all(v == 0 for k, v in net.state_dict().items() if k.endswith("num_batches_tracked"))


def test_initialisation_by_class_name():
    def initialise(module):
        if "BatchNorm" in type(module).__name__:
            module.weight.data.fill_(3)
            module.bias.data.zero_()

    net = trained().apply(initialise)
    assert all((m.weight == 3).all() for m in net.modules() if isinstance(m, nn.BatchNorm2d))


Pair = namedtuple("Pair", "maps pooled")


class Structured(Net):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, images):
        maps = self.forward_features(images)
        return self.pack(maps, maps.mean((2, 3)))


@pytest.mark.parametrize(
    ("pack", "select"),
    [
        (lambda a, b: (a, b), 1),
        (Pair, "pooled"),
        (lambda a, b: {"maps": a, "pooled": b}, "pooled"),
        (lambda a, b: [a, b], lambda out: out[-1]),
    ],
)
def test_structured_outputs(pack, select):
    with pytest.raises(ValueError, match=r"ambiguous.*\(2, 6, 8, 8\).*select="):
        trained(Structured(pack))
    net, (support, labels, query) = trained(Structured(pack), select=select), episode(2)
    result = net(query, support_images=support, support_labels=labels)
    assert result.task.embedding.shape == (2, 6) and type(result.query) is type(pack(1, 2))
    shapes = [tuple(t.shape) for t in torch.utils._pytree.tree_leaves(result.query)]
    assert shapes == [(2, 4, 6, 8, 8), (2, 4, 6)]


def test_pass_1_in_chunks():
    net, (support, labels, _) = trained().eval(), episode(2)
    expected, sizes = net.embed_task(support, labels).embedding, []
    net.stem.register_forward_hook(lambda module, args, out: sizes.append(len(out)))
    assert_close(net.embed_task(support, labels, chunk_size=5).embedding, expected)
    assert sizes == [5, 5, 2]
    with pytest.raises(ValueError, match="needs eval mode"):
        net.train().embed_task(support, labels, chunk_size=5)


def test_too_large_a_task_is_refused_before_pass_1():
    net = trained()
    net.stem.register_forward_hook(lambda *_: pytest.fail("the backbone ran"))
    with pytest.raises(ValueError, match="past the limit"):
        net.embed_task(torch.zeros(()).expand(10_000, 3, 8, 8), torch.arange(10_000))


def test_fusion_by_concatenation():
    net, (support, labels, query) = trained(fusion="concat").eval(), episode(2)
    task = net.embed_task(support, labels)
    expected = torch.cat([net(query, task=None), task.embedding[:, None].expand(2, 4, 24)], 2)
    assert_close(net(query, task=task), expected)
    assert not list(net.adapter_parameters())


def test_sizes_on_resnet_12():
    backbone, images = ResNet12(), torch.randn(2, 3, 32, 32)
    own = sum(p.numel() for p in backbone.parameters())
    ours = sum(p.numel() for p in wrap_backbone(backbone, images).adapter_parameters())
    paper = wrap_backbone(backbone, images, preset="paper").mate.film.generators
    assert round(own / 1e6, 1) == 12.4 and ours < 0.1 * own
    assert round(sum(p.numel() for p in paper.parameters()) / 1e6, 1) == 32.9


def test_the_penalty_is_the_papers():
    net, embeddings = trained(), torch.randn(4, 24).double()
    outputs = net.mate.film.generators.groups[0](net.mate.conditioner(embeddings))
    ratios = [torch.pdist(layer, 1).sum() / torch.pdist(embeddings, 1).sum() for layer in outputs]
    assert_close(net.film_penalty(Task(embeddings)), 1e-6 * sum(1 / (r + 1e-5) for r in ratios))


@pytest.mark.parametrize("distance", [0, 1e-7, 1e-2, 0.1])
@pytest.mark.parametrize("tasks", ["one", "equal", "different"])
def test_the_penalty_is_harmless(tasks, distance):
    net = perturb(wrap_backbone(Net(), torch.randn(2, 3, 8, 8)), distance)
    embeddings = {
        "one": torch.randn(24),
        "equal": torch.ones(3, 24),
        "different": torch.randn(3, 24),
    }
    penalty = net.film_penalty(Task(embeddings[tasks]))
    penalty.backward()
    assert 0 <= penalty < 1e-3 and all(
        g.norm() < 0.1 for p in net.parameters() if (g := p.grad) is not None
    )


def test_the_injector_alone_takes_any_vector():
    backbone, images = Net().eval(), torch.randn(3, 3, 8, 8)
    film, conditions = FiLMInjector(backbone, images, condition_dim=2), torch.randn(3, 2)
    assert torch.equal(film(backbone, images, conditions[0]), backbone(images))
    for parameter in film.parameters():
        parameter.data.normal_()
    alone = [film(backbone, x[None], c) for x, c in zip(images, conditions, strict=True)]
    assert_close(film(backbone, images, conditions), torch.cat(alone), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(alone[0], backbone(images[:1]))
    with pytest.raises(ValueError, match="a row for each image"):
        film(backbone, images, conditions[:2])


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ({"include": "blocks"}, ["blocks.0.bn", "blocks.1.bn"]),
        ({"include": ["bn", "*.1.*"]}, ["bn", "blocks.1.bn"]),
        ({"include": nn.BatchNorm2d, "exclude": "blocks.0"}, ["bn", "blocks.1.bn"]),
    ],
)
def test_choosing_layers(options, paths):
    rows = trained(**options).summary().splitlines()[1:-1]
    assert [row.split()[0] for row in rows] == paths


@pytest.mark.parametrize(
    ("backbone", "options", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3), {}, "No norm layer ran in Conv2d"),
        (trained, {}, "already wrapped"),
        (lambda: nn.Sequential(trained()), {}, "'0' is already wrapped"),
        (Net, {"include": "layer9"}, "matches none.*blocks.0.bn"),
        (Net, {"exclude": "*"}, "leave no norm"),
        (Net, {"preset": "best"}, "preset must be"),
        (lambda: nn.Sequential(Net(), torch.jit.ScriptModule()), {}, "TorchScript"),
    ],
)
def test_wrapping_errors_name_the_cause(backbone, options, message):
    with pytest.raises(ValueError, match=message):
        trained(backbone(), **options)


def test_a_backbone_that_collects_features_with_a_hook():
    class Collecting(Net):
        def __init__(self, in_a_dict):
            super().__init__()
            self.in_a_dict, self.store, self.kept = in_a_dict, {}, torch.zeros(2, 6, 8, 8)
            self.blocks[1].conv.register_forward_hook(self.keep)

        def keep(self, module, args, output):
            self.kept = self.store["kept"] = output

        def forward(self, images):
            self.forward_features(images)
            return self.store["kept"] if self.in_a_dict else self.kept

    with pytest.raises(RuntimeError, match="Store such values in a dict"):
        trained(Collecting(False))
    net, (support, labels, query) = trained(Collecting(True)).eval(), episode()
    task = net.embed_task(support, labels)
    assert (net(query, task=task) - net(query, task=None)).abs().max() > 1e-2


def test_an_argument_may_skip_layers():
    class Early(Net):
        def forward(self, images, early=False):
            return self.bn(self.stem(images)) if early else super().forward(images)

    net, (support, labels, query) = trained(Early()).eval(), episode()
    task = net.embed_task(support, labels)
    assert_close(net(query, task=task, early=True), net.specialize(task)(query, early=True))


def test_hooks_on_a_norm_see_the_conditioned_output(scene):
    net, task, query, _ = scene
    seen = []
    net.bn.register_forward_hook(lambda module, args, out: seen.append(module) or 2 * out)
    net.bn.register_full_backward_hook(lambda module, *_: seen.append(module))
    found = net(query[0], task=task[0])
    found.sum().backward()
    assert seen == [net.bn, net.bn]
    assert_close(net.specialize(task[0])(query[0]), found)


def test_a_dataclass_output_under_reentrant_checkpointing():
    output = make_dataclass("Output", ["maps", "pooled"], frozen=True)
    net, (support, labels, query) = trained(Structured(output), select="pooled"), episode(2)
    net.reentrant = True
    pooled = net(query, support_images=support, support_labels=labels).query.pooled
    pooled.square().sum().backward()
    assert pooled.shape == (2, 4, 6)
    assert net.mate.film.generators.groups[0].output_bias.grad.any(2).all()


def test_a_stand_in_never_drops_the_task(scene):
    net, task, query, _ = scene
    with pytest.raises(TypeError, match="must be one tensor"):
        net.conditioned(task).forward_features([query[0]])


def test_arguments_never_go_to_the_wrong_place(scene):
    net, task, query, _ = scene
    with pytest.raises(TypeError, match="task by name"):
        net(query, task)
    support, labels, query = episode()
    given = {"support_images": support, "support_labels": labels, "offset": torch.ones(4, 1)}
    with pytest.raises(ValueError, match="support_kwargs"):
        net(query, **given)
    result = net(query, **given, support_kwargs={"offset": torch.zeros(6, 1)}, chunk_size=4)
    task = net.embed_task(support, labels)
    assert_close(result[:2], (net(support, task=task), net(query, task=task) + 1))
