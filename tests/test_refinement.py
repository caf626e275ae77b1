"""`refine` returns a task like any other, and touches nothing else."""

import copy
import random

import numpy as np
import pytest
import torch
from oracle import Net, conditioned, episode, perturb, trained
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from benchmarks.measure import peak_bytes
from mate_plugin import Task, svm, wrap_backbone


def refined(net, support, labels, *args, steps=4, **options):
    return net.refine(
        net.embed_task(support, labels), support, labels, *args, steps=steps, **options
    )


def fresh(backbone=None, **options):
    return wrap_backbone((backbone or Net()).double().eval(), episode()[0], **options)


def transformer():
    layer = nn.TransformerEncoderLayer(64, 2, 16, batch_first=True)
    return nn.Sequential(nn.Flatten(2), layer, nn.LayerNorm(64), nn.Flatten())


MODELS = {
    "fresh": fresh,
    "trained": trained,
    "frozen": lambda: trained(freeze_backbone=True),
    "paper": lambda: trained(preset="paper"),
    "inner layer": lambda: fresh(select="blocks.1"),
    "LayerNorm": lambda: fresh(transformer()),
}


def squared_weights(features, labels):
    features = 10 * F.normalize(F.normalize(features) - F.normalize(features).mean(0))
    targets = F.one_hot(labels.unique(return_inverse=True)[1]).T.to(features)
    return svm.svm_weights(features[None], targets[None], 0.1, 1.0).square().sum()


@pytest.mark.parametrize("model", MODELS)
def test_the_margin_widens(model):
    net, (support, labels, _) = MODELS[model]().eval(), episode()
    tasks = net.embed_task(support, labels), refined(net, support, labels, steps=16, augment=None)
    before, after = (squared_weights(net.select_features(support, task=t), labels) for t in tasks)
    assert after < before


class Restless(Net):
    """Even in eval mode, it counts its calls and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, images):
        self.calls += 1
        return super().forward(images) + 0 * torch.rand(())


def noisy(image):
    return image + 0.1 * torch.randn_like(image) + random.random() + np.random.rand()


def everything(net):
    states = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1]
    tensors = [(p.requires_grad, p.grad is None) for p in net.parameters()]
    return copy.deepcopy((net.state_dict(), tensors, [m.training for m in net.modules()], states))


@pytest.mark.parametrize("augment", ["auto", None, noisy])
@pytest.mark.parametrize("model", [*MODELS.values(), lambda: fresh(Restless())])
def test_it_changes_nothing_and_repeats_in_any_mode(model, augment):
    net, (support, labels, _) = model().train(), episode()
    task, images = net.embed_task(support.requires_grad_(), labels), support.clone()
    before, found = everything(net), []
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with context():
            found.append(net.refine(task, support.clone(), labels, steps=3, augment=augment).film)
    assert_close(everything(net), before, atol=0, rtol=0)
    assert support.grad is None and torch.equal(support, images) and task.film is None
    torch.manual_seed(5)
    found.append(net.eval().refine(task, support, labels, steps=3, augment=augment).film)
    assert found[0].tensor.any() and not found[0].tensor.requires_grad
    assert all(torch.equal(film.tensor, found[0].tensor) for film in found)


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        net, (support, labels, _) = fresh(), episode()
        assert refined(net, support, labels).film.tensor.any()


def test_a_refined_task_works_wherever_a_task_does(tmp_path):
    net, (support, labels, query) = trained().eval(), episode(3)
    tasks = refined(net, support, labels)
    expected = conditioned(net, query, tasks)
    assert not torch.allclose(expected, net(query, task=net.embed_task(support, labels)))
    torch.save(tasks.detach(), tmp_path / "task.pt")
    for same in (tasks, tasks.to("cpu"), torch.load(tmp_path / "task.pt", weights_only=True)):
        assert_close(net(query, task=same), expected)
    assert_close(net(query[1:], task=tasks[1:]), expected[1:])
    assert_close(net(query[[2, 0], 0], task=tasks[[2, 0]]), expected[[2, 0], 0])
    one, plain = tasks[1].detach(), net.specialize(tasks[1])
    models = [net.conditioned(one), net.conditioned(refined(net, support[1], labels[1])), plain]
    for model in (*models, torch.export.export(plain, (query[1],)).module()):
        assert_close(model(query[1]), expected[1])
    exported = torch.export.export(net, (query[1],), {"task": one}).module()
    assert_close(exported(query[1], task=one), expected[1])


def test_indexed_tasks_are_refined_in_their_new_order():
    net, (support, labels, query) = trained().eval(), episode(3)
    tasks, order = net.embed_task(support, labels), [2, 0]
    found = net.refine(tasks[order], support[order], labels[order], steps=4)
    assert_close(
        net(query[order], task=found), net(query, task=refined(net, support, labels))[order]
    )


def test_it_goes_on_from_a_refined_task():
    net, (support, labels, _) = fresh(), episode()
    once = refined(net, support, labels)
    assert_close(net.refine(once, support, labels, steps=0).film.tensor, once.film.tensor)
    assert net.refine(once, support, labels, steps=4).film.tensor.norm() > once.film.tensor.norm()


def test_a_model_with_other_layers_refuses_it():
    (support, labels, query), other = episode(), fresh(exclude="bn")
    task = refined(fresh(), support, labels)
    with pytest.raises(ValueError, match="layers"):
        other(query, task=task)
    with pytest.raises(ValueError, match="layers"):
        other.specialize(task)


@pytest.mark.parametrize("chunk_size", [4, 32])
@pytest.mark.parametrize("labels", ["abcdef", "abbbbb", "aaabbc"])
def test_one_shot_and_unequal_shots(labels, chunk_size):
    net, support = fresh(), episode()[0]
    named = refined(net, support, list(labels), chunk_size=chunk_size).film.tensor
    numbered = refined(net, support, [ord(c) for c in labels], chunk_size=chunk_size).film.tensor
    assert named.any() and torch.equal(named, numbered)


def test_every_image_of_a_large_support_set_is_used_a_chunk_at_a_time():
    net, support, sizes, seen = fresh(), torch.randn(60, 3, 8, 8).double(), [], set()
    labels = torch.tensor([0] * 30 + [1, 2, 3, 4, 5] * 6)
    task = net.embed_task(support, labels)
    net.stem.register_forward_hook(lambda _, args, output: sizes.append(len(output)))

    def note(image):
        seen.add(image.sum().item())
        return image

    net.refine(task, support, labels, steps=100, augment=note, chunk_size=12)
    assert max(sizes) == 12 and len(seen) == 60


@pytest.mark.parametrize("chunk_size", [8, 32])
def test_each_step_holds_as_many_images_of_a_small_class(chunk_size):
    labels, seen = torch.tensor([0] * 20 + [1] * 3), []
    support = (labels[:, None, None, None] + 0.01 * torch.randn(23, 3, 8, 8)).double()
    refined(fresh(), support, labels, chunk_size=chunk_size, augment=lambda x: seen.append(x) or x)
    assert torch.cat(seen).mean().item() == pytest.approx(0.5, abs=0.005)


def test_memory_does_not_grow_with_the_support_set():
    net, peaks = wrap_backbone(Net(width=16).eval(), torch.randn(2, 3, 32, 32)), []
    for way, shot in ((8, 4), (100, 20)):
        support, labels = torch.randn(way * shot, 3, 32, 32), torch.arange(way).repeat(shot)
        task = Task(torch.ones(64))
        peaks.append(peak_bytes(lambda: net.refine(task, support, labels, steps=2)))  # noqa: B023
    assert peaks[1] < 1.2 * peaks[0]


def test_other_inputs_are_not_augmented():
    backbone = nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Flatten())
    signals, labels = torch.randn(6, 3, 16), episode()[1]
    net = wrap_backbone(backbone.eval(), signals)
    found = [refined(net, signals, labels, augment=way).film.tensor for way in ("auto", None)]
    assert found[0].any() and torch.equal(*found)


def test_token_ids_with_a_mask():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Embedding(20, 8), nn.LayerNorm(8), nn.ReLU())

        def forward(self, ids, mask):
            return (self.layers(ids) * mask[..., None]).sum(1)

    ids, labels = torch.randint(20, (2, 6, 5)), episode(2)[1]
    mask = torch.arange(5) < torch.randint(1, 5, (2, 6, 1))
    net = wrap_backbone(Text().eval(), ids[0], example_kwargs={"mask": mask[0]})
    task = net.embed_task(ids, labels, mask=mask)
    found = [net.refine(task, x, labels, mask=mask, steps=3).film.tensor for x in (ids, ids * mask)]
    assert found[0].any() and torch.equal(*found)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_gives_the_same_task(reentrant):
    net, (support, labels, _) = perturb(fresh()), episode()
    expected = refined(net, support, labels).film.tensor
    net.reentrant = reentrant
    assert_close(refined(net, support, labels).film.tensor, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lower_precisions_find_the_same_direction(dtype):
    backbone, (support, labels, _) = Net().eval(), episode()
    exact = refined(fresh(copy.deepcopy(backbone)), support, labels, steps=16).film.tensor
    net = wrap_backbone(backbone.to(dtype), support.to(dtype))
    found = refined(net, support.to(dtype), labels, steps=16).film.tensor
    assert F.cosine_similarity(found.flatten(), exact.flatten(), 0) > 0.7


def test_classes_that_are_tight_clusters_already_are_left_nearly_alone():
    net, labels = fresh(), torch.arange(3).repeat(4)
    centres, noise = torch.randn(3, 3, 8, 8).double()[labels], torch.randn(12, 3, 8, 8).double()
    tight, loose = (refined(net, centres + size * noise, labels).film for size in (0.1, 3))
    assert tight.tensor.norm() < 0.1 * loose.tensor.norm()


@pytest.mark.parametrize(
    ("shared", "shots", "kept"),
    [
        (3, [1, 1, 1], 1),
        (0, [2, 2, 2], 1 / 3),
        (0, [4, 4, 4], 0.48),
        (0, [8, 8, 8], 0.6),
        (0, [1, 8, 8], 1 / 3),
    ],
)
def test_more_is_kept_where_images_look_alike_or_are_many(monkeypatch, shared, shots, kept):
    labels = torch.arange(3).repeat_interleave(torch.tensor(shots))
    support, norm = torch.randn(len(labels), 32).double(), nn.LayerNorm(32).double()
    nn.init.constant_(norm.bias, shared)
    net = wrap_backbone(nn.Sequential(norm), support)
    found = refined(net, support, labels).film.tensor
    monkeypatch.setattr("mate_plugin.refine._reach", lambda features, labels: 1)
    whole = refined(net, support, labels).film.tensor
    assert float(found.norm() / whole.norm()) == pytest.approx(kept)


def test_images_that_are_all_the_same_change_nothing():
    net, (support, labels, query) = fresh(), episode()
    task = refined(net, support[:1].expand_as(support), labels, augment=None)
    assert_close(net(query, task=task), net(query, task=None), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize("where", ["features", "gradient"])
def test_a_step_that_is_not_finite_is_an_error(where, step):
    net, (support, labels, _), calls = fresh(), episode(), iter(range(-1, 9))
    task = net.embed_task(support, labels)

    def spoil(module, args, output):
        if next(calls) != step:
            return output
        return output * torch.nan if where == "features" else output + (0 * output).sqrt()

    net.blocks[1].register_forward_hook(spoil)
    with pytest.raises(ValueError, match="not finite"):
        net.refine(task, support, labels, steps=4)


def test_bad_arguments_are_named():
    net, (support, labels, _) = fresh(), episode(2)
    task = net.embed_task(support, labels)
    for arguments, options, message in (
        ((task[0], support, labels), {}, "1 tasks for 2"),
        ((task, support, labels[:, :5]), {}, "labels have shape"),
        ((task, support, 0 * labels), {}, "only one class"),
        ((support, labels, task), {}, "task from embed_task"),
        ((task, support, labels), {"steps": -1}, "steps"),
        ((task, support, labels), {"chunk_size": 1}, "chunk_size"),
        ((task, support, labels), {"augment": "flip"}, "augment"),
        ((task, support, labels), {"augment": lambda image: image[0]}, "augment"),
    ):
        with pytest.raises(ValueError, match=message):
            net.refine(*arguments, **options)
    with pytest.raises(ValueError, match="film"):
        fresh(fusion="concat").refine(task, support, labels)


def test_progress_is_shown_only_when_asked(capsys):
    net, (support, labels, _) = fresh(), episode(2)
    refined(net, support, labels)
    assert capsys.readouterr() == ("", "")
    refined(net, support, labels, progress=True)
    assert capsys.readouterr().err.endswith("step 8 of 8\n")


def test_the_embedding_stays():
    net, (support, labels, _) = fresh(), episode()
    expected = net.embed_task(support, labels).embedding
    assert_close(refined(net, support, labels).embedding, expected)
