import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from commands import train, train_until
from torch.nn.functional import normalize
from torch.testing import assert_close

from mate_plugin.heads import ProtoNetHead
from mate_plugin.reference import Episodes, ResNet12, Split, backbones, load_run, load_split
from mate_plugin.reference.network import plain_network, wrap_for_final_stage
from mate_plugin.reference.settings import Settings, StagePlan
from mate_plugin.reference.training.step import TrainingStep


@pytest.fixture
def train_resnet_12(data, tmp_path, monkeypatch):
    """With small batches and a sixteenth of the channels, for speed."""
    stages, block = Settings.stages, backbones._Block
    monkeypatch.setattr(backbones, "_Block", lambda i, o, d: block(max(3, i // 16), o // 16, d))
    monkeypatch.setattr(Settings, "stages", lambda s: [replace(p, batch=2) for p in stages(s)])
    small = "--backbone resnet12 --image-size 32 --way 2 --val-shot 1 --val-query 1 --steps 1"

    def trained(name, options):
        train(data, tmp_path / name, f"{small} {options}")
        return load_run(tmp_path / name)

    return trained


def width(run):
    return run.net(torch.zeros(1, 3, 32, 32), task=None).shape[1]


def test_given_weights_keep_their_pooling(train_resnet_12, tmp_path):
    runs = {"pooled": "--variant baseline --pooled", "flat": "--variant baseline --recipe paper"}
    runs["from-pooled"] = f"--variant plain --init {tmp_path / 'pooled/baseline-best.pt'}"
    runs["from-flat"] = f"--variant plain --init {tmp_path / 'flat'}"
    assert [width(train_resnet_12(*run)) for run in runs.items()] == [40, 160, 40, 160]


@pytest.mark.parametrize(("size", "pooled"), [(32, False), (32, True), (20, False)])
def test_the_third_block_follows_the_usual_features(size, pooled):
    net, usual = ResNet12(pooled=pooled, third_block=True).eval(), ResNet12(pooled=pooled).eval()
    usual.load_state_dict(net.state_dict())
    images = torch.randn(2, 3, size, size)
    last, maps = usual(images), usual.layer3(usual.layer2(usual.layer1(images)))
    squares = maps.unfold(2, 2, 2).unfold(3, 2, 2).mean((2, 3, 4, 5) if pooled else (4, 5))
    third = 0.6 * last.norm(dim=1, keepdim=True) * normalize(squares.flatten(1))
    assert_close(net(images), torch.cat([last, third], 1))


def test_the_third_block_is_inherited_and_changes_no_baseline_weight(train_resnet_12, tmp_path):
    on = train_resnet_12("on", "--variant baseline --third-block --centred")
    off = train_resnet_12("off", "--variant baseline")
    assert_close(on.net.unwrap().state_dict(), off.net.unwrap().state_dict(), rtol=0, atol=0)
    start = f"--init {tmp_path / 'on'}"
    with_mate = train_resnet_12("mate", start)
    turned_off = train_resnet_12("turned-off", f"{start} --variant plain --no-third-block")
    assert [width(run) for run in (on, off, with_mate, turned_off)] == [240, 160, 240, 160]


def test_each_quarter_turn_is_a_class():
    images = np.zeros((8, 32, 32, 3), np.uint8)
    images[:, :16] = 100 + np.arange(8, dtype=np.uint8)[:, None, None, None]  # a bright top
    images[4:, ..., 1:] = 0  # the second class is red
    source = Episodes(Split(images, np.arange(2).repeat(4), ("grey", "red")), 2, 1, 1)
    source.preprocess = lambda pixels, augment: pixels.float()
    turned, labels = source.whole_classes(np.random.default_rng(0), 64, rotations=True)
    assert set(labels.tolist()) == set(range(8))
    for image, label in zip(turned, labels.tolist(), strict=True):
        upright = image.rot90(-(label % 4))
        assert upright[:16, :, 0].all() and not upright[16:].any()
        assert upright[..., 1].any() == (label // 4 == 0)


def test_rotations_train_and_resume(data, tmp_path):
    for _ in range(2):
        folder = train(data, tmp_path, "--rotations --adapter-lr 0.01 --resume")
    classifier = torch.load(folder.checkpoint("baseline", "best"))["classifier"]
    assert len(classifier["bias"]) == 4 * len(load_split(data, "train").classes)
    groups = torch.load(folder.checkpoint("final", "latest"))["trainer"]["optimizer"]
    backbone, adapter = (group["lr"] for group in groups["param_groups"])
    assert adapter / backbone == pytest.approx(0.01 / 2e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--pooled", "an option of resnet12"),
        ("--third-block", "--third-block is an option of resnet12"),
        ("--rotations --recipe paper", "trains a baseline"),
        ("--rotations --init theirs.pth", "trains a baseline"),
        ("--centred --recipe paper", "has a baseline"),
        ("--centred --variant film-svm", "has a baseline"),
        ("--adapter-lr 0.1 --variant plain", "has no adapter"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(data, tmp_path, options, cause):
    with pytest.raises(SystemExit, match=cause):
        train(data, tmp_path, options)


def test_the_adapter_has_its_own_rate(data):
    settings = Settings(backbone="conv4", head="protonet").resolved(16)
    network = plain_network(settings)
    wrap_for_final_stage(network, settings)
    stage = StagePlan("final", 10, 1e-5, 1, "adamw", adapter_rate=1e-2)
    before = copy.deepcopy(network)
    TrainingStep(network, stage, Episodes(load_split(data, "train"), 5, 2, 2).batch).step(0)
    for part, rate in ((lambda net: net.unwrap(), 1e-5), (lambda net: net.mate, 1e-2)):
        pairs = zip(part(network.net).parameters(), part(before.net).parameters(), strict=True)
        largest = max((new - old).abs().max().item() for new, old in pairs)
        assert largest == pytest.approx(rate, rel=0.05)  # Adam's first step is its rate


def mean_direction(run, data):
    images = run.preprocess(torch.from_numpy(load_split(data, "train").images))
    with torch.no_grad():
        return normalize(run.net(images, task=None), dim=1).mean(0)


def assert_head_is_centred_on(run, centre):
    support, query = torch.rand(2, 4, len(centre))
    labels, head = [0, 1, 0, 1], ProtoNetHead()
    expected = head(*(10 * normalize(normalize(x) - centre) for x in (query, support)), labels)
    found = run.head(query, support, labels)
    assert_close(found / found.norm(), expected / expected.norm())


def test_both_stages_are_centred_on_the_baselines_training_mean(data, tmp_path):
    folder = train(data, tmp_path, "--centred --head protonet")
    stored = torch.load(folder.checkpoint("baseline", "best"))["centre"]
    assert torch.equal(folder.latest("final")["centre"], stored)
    baseline = load_run(f"{tmp_path}:baseline")
    for run in (baseline, load_run(tmp_path)):
        assert_head_is_centred_on(run, mean_direction(baseline, data))


def test_centring_is_inherited_and_changes_no_baseline_weight(data, tmp_path):
    runs = {"on": "--variant baseline --centred", "off": "--variant baseline"}
    for source in ("on", "off"):
        runs[f"from-{source}"] = f"--variant plain --init {tmp_path / source}"
    runs["turned-on"] = runs["from-off"] + " --centred"
    runs["turned-off"] = runs["from-on"] + " --no-centred"
    for name, options in runs.items():
        train(data, tmp_path / name, f"{options} --head protonet")
    on, off = (load_run(tmp_path / name) for name in ("on", "off"))
    assert_close(on.net.unwrap().state_dict(), off.net.unwrap().state_dict(), rtol=0, atol=0)
    centre = mean_direction(off, data)
    for name in runs:
        assert_head_is_centred_on(load_run(tmp_path / name), centre * name.endswith("on"))


def test_a_centred_run_resumes_to_the_same_weights(data, tmp_path):
    options = "--centred --steps 3 --save-every 0 --resume"
    whole = train(data, tmp_path / "whole", options)
    train_until("final", 2, data, tmp_path / "broken", options)
    broken = train(data, tmp_path / "broken", options)
    found, expected = (run.latest("final") for run in (broken, whole))
    for key in ("embedding", "head", "centre"):
        assert_close(found[key], expected[key], rtol=0, atol=0)
