"""Changes made to the backbone after wrapping, and libraries that walk, shard or save a model."""

import copy
from functools import cached_property

import pytest
import torch
from oracle import Net, episode, fit, gradients, outputs, perturb, trained
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from mate_plugin import DualBatchNorm, FiLMInjector, FiLMValues, Task, load_adapter, wrap_backbone

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def with_group_norms():
    backbone = Net()
    for module in (backbone, *backbone.blocks):
        module.bn = nn.GroupNorm(2, 6)
    return backbone


EITHER_NORM = pytest.mark.parametrize("build", [Net, with_group_norms])


def vit():
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return ViTModel(ViTConfig(**sizes, intermediate_size=16, image_size=8, patch_size=4))


def test_the_tree_agrees_with_the_keys():
    def walk(module, prefix=""):
        tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        yield from (prefix + name for name, _ in tensors)
        for name, child in module.named_children():
            yield from walk(child, f"{prefix}{name}.")

    net = trained()
    for module in (net, net.conditioned(Task(torch.ones(24)))):
        assert set(walk(module)) == net.state_dict().keys()


def test_the_wrapper_runs_the_public_parts():
    net, ran = trained(), []
    for module in net.modules():
        if isinstance(module, DualBatchNorm | FiLMInjector):
            module.register_forward_hook(lambda module, *_: ran.append(type(module)))
    net(episode()[2], task=Task(torch.ones(24)))
    assert ran == [DualBatchNorm] * 3 + [FiLMInjector]


@pytest.mark.parametrize("frozen_later", [False, True])
def test_weights_loaded_after_a_trial_call_reach_both_passes(frozen_later):
    (support, labels, query), other = episode(), Net().double()
    net = wrap_backbone(backbone := Net().double(), support)
    net(query, support_images=support, support_labels=labels)
    other(3 * support + 1)
    backbone.load_state_dict(other.state_dict())
    expected = wrap_backbone(other, support).eval()
    if frozen_later:
        expected.mate.load_state_dict(net.mate.state_dict())
        fit(net.eval()), fit(expected)
    assert_close(outputs(net), outputs(expected))


def test_norms_frozen_after_training_keep_the_answer():
    from timm.layers import freeze_batch_norm_2d

    net = fit(trained(dtype=torch.float32))
    before = outputs(net)
    assert_close(outputs(freeze_batch_norm_2d(net)), before)
    assert type(net.unwrap().bn).__name__ == "FrozenBatchNorm2d"


@EITHER_NORM
def test_changes_that_cannot_be_followed_are_refused(build):
    net = trained(build())
    net.blocks[0].bn = nn.Identity()
    with pytest.raises(RuntimeError, match=r"'blocks\.0\.bn' was a .* before wrapping"):
        outputs(net)


def test_children_may_change_on_either_side():
    net = trained(backbone := nn.Sequential(Net(), nn.Linear(24, 2), nn.Linear(2, 2)))
    backbone[1] = nn.Linear(24, 3)
    assert net.state_dict()["1.weight"].shape == (3, 24)
    net._modules["2"] = nn.ReLU()  # as quantisation does
    backbone.append(nn.Tanh())
    assert net.float()(torch.ones(2, 3, 8, 8), task=Task(torch.ones(2))).shape == (2, 3)
    assert [type(layer) for layer in backbone][2:] == [nn.ReLU, nn.Tanh]


def test_an_average_of_a_model_whose_weights_came_after_wrapping():
    from timm.utils import ModelEmaV2

    plain, averages = Net().double(), []
    plain(3 * episode()[0] + 1)
    for backbone in (copy.deepcopy(plain), Net().double()):
        torch.manual_seed(0)
        net = wrap_backbone(backbone, episode()[0])
        net.load_state_dict(plain.state_dict())
        average = ModelEmaV2(net, 0.9)
        average.update(fit(net))
        averages.append(outputs(average.module))
    assert_close(*averages)


def test_specializing_tied_norms_and_pruned_convolutions():
    backbone = Net().double()
    backbone.blocks[0].bn.weight = backbone.bn.weight
    prune.random_unstructured(backbone.stem, "weight", 0.5)
    net, query, task = fit(trained(backbone)).eval(), episode()[2], Task(torch.ones(24))
    assert_close(net.specialize(task)(query), net(query, task=task))


def test_a_dual_norm_alone_under_functional_call():
    model = nn.Sequential(DualBatchNorm(first := nn.BatchNorm1d(3))).eval()
    doubled, x = {key: 2 * p for key, p in model.named_parameters()}, torch.randn(4, 3)
    assert doubled.keys() <= model.state_dict().keys()
    assert_close(torch.func.functional_call(model, doubled, x), 2 * model(x))
    assert isinstance(first.weight, nn.Parameter)


def test_update_bn_is_refused_where_it_would_leave_stale_statistics():
    net = trained()
    with pytest.raises(RuntimeError, match="update_bn"):
        torch.optim.swa_utils.update_bn([episode()[0]], net.conditioned(Task(torch.ones(24))))


def test_to_empty_and_then_a_plain_checkpoint():
    plain = Net().double()
    for start in ("cpu", "meta"):
        net = wrap_backbone(Net().double(), episode()[0]).to(start).to_empty(device="cpu")
        net.load_state_dict(plain.state_dict())
        assert_close(outputs(net), outputs(wrap_backbone(plain, episode()[0])))


@EITHER_NORM
@pytest.mark.parametrize("before_wrapping", [False, True])
def test_pruned_norms(build, before_wrapping):
    backbone = build().double()
    net = None if before_wrapping else trained(backbone)
    prune.random_unstructured(backbone.bn, "weight", 0.5)
    net = fit(net or trained(backbone))
    seen = []
    with net.bn.register_forward_hook(lambda module, args, out: seen.append(out)):
        found = outputs(net)
    assert (seen[-1][:4, net.bn.weight_mask == 0].std((0, 2, 3)) < 1e-12).all()
    assert_close(found[:1], outputs(net, tasks=slice(1)))
    with pytest.raises(ValueError, match="pruning"):
        net.specialize(Task(torch.ones(24)))


def test_fast_weights_on_a_norms_parameters():
    class FastNorm(nn.BatchNorm2d):
        def forward(self, x):
            weight = getattr(self.weight, "fast", self.weight)
            return nn.functional.batch_norm(x, None, None, weight, self.bias, training=True)

    backbone = Net()
    backbone.bn = FastNorm(6)
    net = trained(backbone)
    expected = copy.deepcopy(net)
    net.bn.weight.fast = 2 * net.bn.weight
    expected.bn.weight.data *= 2
    assert_close(outputs(net), outputs(expected))


@EITHER_NORM
def test_accelerate(build, tmp_path):
    from accelerate import Accelerator, dispatch_model, load_checkpoint_in_model

    saved, loaded = fit(trained(build())), trained(build())
    Accelerator(cpu=True).save_model(saved, tmp_path)
    load_checkpoint_in_model(loaded, str(tmp_path))
    assert_close(outputs(dispatch_model(loaded, {"": "cpu"}, force_hooks=True)), outputs(saved))


def test_distributed_checkpoints():
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    saved, loaded = fit(trained()), trained()
    set_model_state_dict(loaded, get_model_state_dict(saved))
    assert_close(outputs(loaded), outputs(saved))


def _sharded(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    net, mesh = trained(dtype=torch.float32), init_device_mesh("cpu", (2,))
    net.gain = nn.Parameter(torch.ones(2, 1, 1)[:1, 0])  # FSDP takes no scalars
    whole = copy.deepcopy(net)
    for module in (*net.blocks, net):
        fully_shard(module, mesh=mesh)
    fit(net, steps=3, optimizer=torch.optim.SGD), fit(whole, steps=3, optimizer=torch.optim.SGD)
    assert_close({k: v.full_tensor() for k, v in gradients(net).items()}, gradients(whole))
    assert_close(outputs(net), outputs(whole))
    torch.distributed.destroy_process_group()


def test_fsdp(tmp_path):
    torch.multiprocessing.spawn(_sharded, (tmp_path,), nprocs=2)


@pytest.mark.parametrize("saved", [[], ["layernorm"]])
def test_peft(saved):
    from peft import LoraConfig, inject_adapter_in_model

    net = trained(vit(), torch.float32, select="pooler_output").eval()
    support, labels, query = episode(2, dtype=torch.float32)
    task = net.embed_task(support, labels)
    before = net(query[0], task=task[0]).pooler_output
    config = LoraConfig(r=2, target_modules=["dense"], modules_to_save=saved)
    inject_adapter_in_model(config, net)
    assert_close(net(query[0], task=task[0]).pooler_output, before)
    assert_close(net(query, task=task).pooler_output[0], before)


def test_save_pretrained_and_back(tmp_path):
    net = trained(vit(), torch.float32, select="pooler_output").eval()
    support, labels, query = episode(dtype=torch.float32)
    net.save_pretrained(tmp_path)
    again = load_adapter(type(net.unwrap()).from_pretrained(tmp_path), query, tmp_path)
    assert_close(*(n(query, task=n.embed_task(support, labels))[1] for n in (net, again)))


def test_checkpointing_a_frozen_transformer_saves_memory_and_keeps_gradients():
    net = trained(vit(), torch.float32, select="pooler_output", freeze_backbone=True).train()
    results = []
    for _ in range(2):
        sizes, images = [], episode(dtype=torch.float32)[0].fill_(1)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, sizes=sizes: sizes.append(t.numel()) or t, lambda t: t
        ):
            loss = net(images, task=Task(torch.ones(16))).pooler_output.sum()
        results.append((sum(sizes), torch.autograd.grad(loss, list(net.adapter_parameters()))))
        net.activation_checkpointing_enable()
    assert results[1][0] < results[0][0]
    assert_close(results[0][1], results[1][1])


@EITHER_NORM
def test_torch_func(build):
    net, query = trained(build()).eval(), episode(2, 32)[2]
    task, weights = Task(torch.randn(2, 24).double()), dict(net.named_parameters())

    def loss(weights, query):
        return torch.func.functional_call(net, weights, query, {"task": task}).square().mean()

    expected = torch.autograd.grad(loss(weights, query), list(weights.values()))
    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, query[None])
    assert_close([slope[0] for slope in found.values()], list(expected))


def test_a_conditioned_model_takes_arrays_and_hooks_and_leaves_no_task_behind():
    class Lazy(Net):
        @cached_property
        def steps(self):
            return [self.bn, *self.blocks]

        def encode(self, array):
            return nn.Sequential(self.stem, *self.steps)(torch.as_tensor(array))

    net, (support, labels, query) = trained(Lazy()).eval(), episode()
    task, seen = net.embed_task(support, labels), []
    plain, model = copy.deepcopy(net.unwrap()), net.conditioned(task)
    assert_close(model.encode(query.numpy()), net.specialize(task).encode(query))
    assert torch.equal(net.unwrap().encode(query), plain.encode(query))
    for module in (model, model.bn, model.blocks[1], model.get_submodule("blocks.0")):
        module.register_forward_hook(lambda *_: seen.append(1))
    model.blocks[1](model(query).view(4, 6, 2, 2))
    assert len(seen) == 5
    assert not net.train().specialize(task).training


def test_an_inner_layer_gives_the_features():
    backbone = nn.Sequential(Net(), nn.ReLU(inplace=True), nn.Linear(24, 2))
    backbone[0].register_forward_hook(lambda module, args, output: -output)
    net, (support, labels, query) = trained(backbone, select="0").eval(), episode(2)
    inner = wrap_backbone(backbone[0], support[0]).eval()
    for ours, theirs in zip(net.adapter_parameters(), inner.adapter_parameters(), strict=True):
        theirs.data = ours.data
    inner.mate.conditioner.load_state_dict(net.mate.conditioner.state_dict())
    task = net.embed_task(support, labels)
    assert_close(task.embedding, inner.embed_task(support, labels).embedding)
    assert_close(net.select_features(query, task=task), inner(query, task=task))
    assert net(query, task=task).shape == (2, 4, 2)
    with pytest.raises(ValueError, match="'nothing' is no layer"):
        trained(select="nothing")


def test_a_task_carries_film_values(tmp_path):
    net, query = trained().eval(), episode(2)[2]
    layers = net.mate.film.generators.layers
    task = Task(torch.randn(2, 24), film=FiLMValues(torch.randn(2, 2, 18) / 4, layers))
    torch.save(task, tmp_path / "task")
    task, expected = torch.load(tmp_path / "task").detach().to("cpu"), net(query, task=task)
    assert not torch.allclose(expected, net(query, task=Task(task.embedding)))
    assert_close(net(query.flip(0), task=task[[1, 0]]).flip(0), expected)
    assert_close(net.specialize(task[[1, 0]][0])(query[1]), expected[1])
    assert_close(net(query[1:], task=task[1:]), expected[1:])
    with pytest.raises(ValueError, match=r"other layers.*'bn'"):
        trained(exclude="bn")(query, task=task)


def test_an_adapter_file_holds_a_backbone_that_was_trained(tmp_path):
    net, images = perturb(wrap_backbone(Net().double(), episode()[0])), episode()[0]
    net.save_adapter(tmp_path / "alone")
    fit(net).save_adapter(tmp_path / "whole")
    load_adapter(Net().double(), images, tmp_path / "whole").save_adapter(tmp_path / "again")
    assert_close(outputs(load_adapter(Net().double(), images, tmp_path / "again")), outputs(net))
    with pytest.raises(ValueError, match="other weights"):
        load_adapter(Net().double(), images, tmp_path / "alone")
    (tmp_path / "whole").write_bytes((tmp_path / "whole").read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(ValueError, match="fails its checksum"):
        load_adapter(Net().double(), images, tmp_path / "whole")
