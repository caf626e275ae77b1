import copy

import pytest
import torch
from oracle import Net, episode, outputs, trained
from torch import nn
from torch.testing import assert_close

from mate_plugin import DualBatchNorm, Task, load_adapter, wrap_backbone


def test_keys_only_add_and_survive_hosts_that_cut_names():
    backbone = nn.Sequential()
    backbone.add_module("encoder", Net())
    net = trained(backbone)
    added = net.state_dict().keys() - backbone.state_dict().keys()
    assert list(net.state_dict())[: -len(added)] == list(backbone.state_dict())
    assert not any(word in key for key in added for word in ("module", "encoder", "feature."))
    assert dict(net.named_parameters()).keys() <= net.state_dict().keys()
    assert net.get_submodule("encoder.bn") is dict(net.named_modules())["encoder.bn"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_plain_checkpoint_loads_strictly_and_seeds_the_adapter(nested):
    plain, net = Net().double(), trained()
    net.reset_adapter()
    plain(episode()[0])
    plain.bn.weight.data.normal_()
    hold = nn.Sequential if nested else lambda module: module
    hold(net).load_state_dict(hold(plain).state_dict())
    assert_close(
        outputs(net),
        plain.eval()((torch.manual_seed(1) and episode(2))[2].flatten(0, 1)).view(2, 4, -1),
    )


@pytest.mark.parametrize("nested", [False, True])
def test_a_wrapped_checkpoint_loads(nested):
    source, target = trained(), trained()
    source.embed_task(*episode(2)[:2])
    hold = nn.Sequential if nested else lambda module: module
    hold(target).load_state_dict(hold(source).state_dict())
    assert torch.equal(outputs(target), outputs(source))


@pytest.mark.parametrize("route", ["the backbone", "a merged state_dict"])
def test_weights_loaded_behind_the_wrappers_back_seed_an_untrained_adapter(route):
    plain, (support, labels, query) = Net().double(), episode()
    plain(support)
    plain.bn.weight.data.normal_()
    net = wrap_backbone(backbone := Net().double(), support).eval()
    if route == "the backbone":
        backbone.load_state_dict(plain.state_dict())
    else:
        net.load_state_dict(net.state_dict() | plain.state_dict())
    assert_close(net(query, task=net.embed_task(support, labels)), plain.eval()(query))


def test_a_module_attached_later_is_not_part_of_the_adapter():
    net, plain = trained(), Net().state_dict()
    net.fc = nn.Linear(2, 2, bias=False)
    assert net.load_state_dict(plain, strict=False).missing_keys == ["fc.weight"]
    net.load_state_dict(plain | {"fc.weight": torch.ones(2, 2)})
    assert net.fc.weight.sum() == 4


@pytest.mark.parametrize("dropped", ["generators", "difference", "conditioner"])
def test_half_an_adapter_is_an_error_and_loads_nothing(dropped):
    net = trained()
    before = outputs(net)
    half = {key: value for key, value in trained().state_dict().items() if dropped not in key}
    with pytest.raises(RuntimeError, match="part of an adapter"):
        net.load_state_dict(half, strict=False)
    assert torch.equal(outputs(net), before)


def test_a_partial_load_keeps_the_adapter_and_reports_plain_names():
    net = trained()
    before = outputs(net)
    result = net.load_state_dict({"gain": net.gain, "stray": net.gain}, strict=False)
    assert result.unexpected_keys == ["stray"] and "stem.weight" in result.missing_keys
    assert torch.equal(outputs(net), before)


def test_layers_still_see_their_checkpoint_version():
    from torchvision.models import mnasnet0_5

    net = wrap_backbone(mnasnet0_5(), torch.randn(2, 3, 32, 32))
    assert not net.load_state_dict(mnasnet0_5().state_dict()).missing_keys
    mnasnet0_5().load_state_dict(net.state_dict(), strict=False)


def test_dual_batch_norm_alone():
    plain = nn.Sequential(nn.BatchNorm1d(3, eps=0.1, momentum=None))
    plain(torch.randn(5, 3))
    model = nn.Sequential(DualBatchNorm(first := nn.BatchNorm1d(3, eps=0.1, momentum=None)))
    model.load_state_dict(plain.state_dict())
    dual, x = model.eval()[0], torch.randn(5, 3)
    assert dual.first is first and dual.weight is first.weight and dual.num_features == 3
    assert torch.equal(dual(x, conditioned=True), plain.eval()(x))
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(model)[0]
    assert {type(converted.first), type(converted.second)} == {nn.SyncBatchNorm}
    with pytest.raises(TypeError, match="needs a BatchNorm"):
        DualBatchNorm(nn.LayerNorm(3))


def test_a_task_saves_without_code(tmp_path):
    task = Task(torch.randn(3, 4))[[2, 0]]
    torch.save(task, tmp_path / "task.pt")
    loaded = torch.load(tmp_path / "task.pt", weights_only=True)
    assert torch.equal(loaded[0].embedding, task.embedding[2])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"preset": "paper"},
        {"include": ["blocks"], "freeze_backbone": True},
        {"fusion": "concat"},
    ],
)
def test_the_adapter_saves_alone(tmp_path, options):
    net = trained(**options)
    support, labels, query = episode(2)
    net(query, support_images=support, support_labels=labels)
    net.save_adapter(tmp_path / "adapter")
    fresh = Net().double()
    fresh.load_state_dict(net.state_dict(), strict=False)
    loaded = load_adapter(fresh, query[0], tmp_path / "adapter")
    assert torch.equal(outputs(loaded), outputs(net))
    assert loaded.summary() == net.summary()


def test_the_wrong_backbone_or_file_is_named(tmp_path):
    path, images = tmp_path / "adapter", episode()[0]
    trained(freeze_backbone=True).save_adapter(path)
    with pytest.raises(ValueError, match="layer bn: saved 6 channels, here 8"):
        load_adapter(Net(width=8).double(), images, path)
    other = Net().double()
    with pytest.raises(ValueError, match=r"(?s)other weights.*stem\.weight"):
        load_adapter(other, images, path)
    assert other.training and other.gain.requires_grad
    assert not load_adapter(other, images, path, check_weights=False).gain.requires_grad
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        load_adapter(other, images, path)


def test_options_that_are_code_must_be_passed_again(tmp_path):
    net = trained(select=torch.relu)
    net.save_adapter(tmp_path / "adapter")
    arguments = copy.deepcopy(net.unwrap()), episode()[0], tmp_path / "adapter"
    with pytest.raises(ValueError, match="select"):
        load_adapter(*arguments)
    assert torch.equal(outputs(load_adapter(*arguments, select=torch.relu)), outputs(net))
