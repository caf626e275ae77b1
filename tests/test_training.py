import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tiny_data
import torch
from commands import train
from torch.testing import assert_close

from mate_plugin import wrap_backbone
from mate_plugin.reference import (
    Batch,
    Conv4,
    Episodes,
    Preprocess,
    ResNet12,
    Split,
    interval,
    load_split,
)
from mate_plugin.reference.backbones import DropBlock
from mate_plugin.reference.cli import main
from mate_plugin.reference.evaluation.compare import Protocol, TrainedRun
from mate_plugin.reference.settings import HEADS, VARIANTS, Settings
from mate_plugin.reference.training.folder import RunFolder

CIFAR_FS = Path(__file__).parents[2] / "shared" / "data" / "cifar-fs"


def trained_to_the_end(data, out, options):
    """So short a stage may gain nothing, and its best checkpoint would then be untrained."""
    folder = train(data, out, options)
    for latest in out.glob("*-latest.pt"):
        shutil.copy(latest, str(latest).replace("latest", "best"))
    return folder


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    options = "--head protonet --steps 20 --baseline-steps 2 --lr 0.01 --tensorboard"
    return trained_to_the_end(data, tmp_path_factory.mktemp("run"), options).path


@pytest.mark.parametrize("head", HEADS)
def test_the_loss_falls(data, tmp_path, head):
    folder = train(data, tmp_path, f"--head {head} --recipe paper --variant film-svm --steps 70")
    losses = [row["loss"] for row in folder.metrics() if "loss" in row]
    assert np.mean(losses[-10:]) < 0.9 * np.mean(losses[:10])


@pytest.mark.parametrize("variant", VARIANTS)
def test_fast_scoring_equals_running_each_episode(data, tmp_path, variant):
    trained_to_the_end(data, tmp_path, f"--recipe paper --variant {variant}")
    model, protocol = TrainedRun(str(tmp_path), torch.device("cpu")), Protocol(shot=2, episodes=7)
    source, rows = model.episodes(protocol)
    batch = Batch.of(source.preprocess(source.images[rows]), 2)
    with torch.no_grad():
        hits = model.network.episode(batch)[0].argmax(2) == batch.query_labels
    assert model.score(protocol, source, rows) == pytest.approx(100 * hits.double().mean(1).numpy())


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_only_the_paper_recipe_trains_through_pass_1(data, tmp_path, recipe):
    folder = trained_to_the_end(data, tmp_path, f"--recipe {recipe} --precision bfloat16")
    before, after = (
        torch.load(folder.checkpoint(s, "best"))["embedding"] for s in ("baseline", "final")
    )
    assert not torch.equal(before["0.0.weight"], after["0.0.weight"])
    # The paper's second norms are fresh, so the first learn through pass 1 or not at all.
    assert not torch.equal(before["0.1.weight"], after["0.1.weight"])
    assert Settings(recipe=recipe).final.first_pass_learns == (recipe == "paper")


def test_compare_pairs_the_same_episodes(run, capsys):
    main(
        [
            "compare",
            str(run),
            str(run),
            f"{run}:baseline",
            f"{run}:other-task",
            "--shot",
            "1",
            "--episodes",
            "40",
        ]
    )
    _, _, same, baseline, other = capsys.readouterr().out.splitlines()
    assert "+0.00 ± 0.00" in same and "± 0.00" not in baseline and "± 0.00" not in other
    results = json.loads((run / "results.json").read_text())["results"]
    assert len(results) == 3 and f"{results[1]['accuracy']:.2f}" in baseline


@pytest.mark.parametrize("stage", ["", ":baseline"])
def test_a_refined_score_equals_refining_each_episode(run, stage):
    protocol, cpu = Protocol(shot=2, episodes=3), torch.device("cpu")
    names = (f"{run}{stage}{more}" for more in (":refined", ":refined:other-task", ""))
    models = [TrainedRun(name, cpu) for name in names]
    source, rows = models[0].episodes(protocol)
    found = [model.score(protocol, source, rows) for model in models]
    support, labels, query, answers = Batch.of(source.preprocess(source.images[rows]), 2)
    network = models[0].network
    net = wrap_backbone(network.net, support[0]) if stage else network.net
    tasks = net.refine(net.embed_task(support, labels), support, labels)
    for task, scores in zip((tasks, tasks[[2, 0, 1]]), found, strict=False):
        logits = network.logits(net(query, task=task), net(support, task=task), labels)
        assert scores == pytest.approx(100 * (logits.argmax(2) == answers).double().mean(1).numpy())
    assert not np.array_equal(found[0], found[2])
    saved = json.loads((run / "results.json").read_text())["results"]
    assert [row["refined"] for row in saved[-3:]] == [True, True, False]


def test_plots_and_tensorboard(run):
    from PIL import Image
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    main(["plot", str(run), "--episodes", "20"])
    assert all(
        np.std(Image.open(run / f"final-{n}.png")) > 5
        for n in ("curves", "embeddings", "attention")
    )
    logged = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("final/loss")
    losses = [r["loss"] for r in RunFolder(run).metrics() if r["stage"] == "final" and "loss" in r]
    assert [event.value for event in logged] == pytest.approx(losses)


def test_a_frozen_timm_backbone_on_two_data_sets_in_mixed_precision(data, tmp_path):
    other = tiny_data.write(tmp_path / "other", size=24, seed=1)
    options = f"--data {other} --backbone timm/test_resnet --freeze --precision bfloat16"
    folder = trained_to_the_end(
        data, tmp_path / "run", f"{options} --recipe paper --head r2d2 --image-size 64"
    )
    before, after = (
        torch.load(folder.checkpoint(s, "best"))["embedding"] for s in ("baseline", "final")
    )
    assert_close({key: after[key] for key in before}, before, rtol=0, atol=0)


def test_a_metaoptnet_checkpoint_is_a_baseline(data, tmp_path):
    parts = [f"conv{i}.weight" for i in (1, 2, 3)] + ["downsample.0.weight"]
    for norm in ("bn1", "bn2", "bn3", "downsample.1"):
        parts += [
            f"{norm}.{n}"
            for n in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
        ]
    weights = ResNet12().state_dict()
    assert set(weights) == {f"layer{i}.0.{part}" for i in (1, 2, 3, 4) for part in parts}
    theirs = {
        "embedding": {f"module.{k}": v for k, v in weights.items()},
        "head": {"scale": torch.tensor([7.0])},
    }
    torch.save(theirs, tmp_path / "theirs.pth", _use_new_zipfile_serialization=False)
    options = f"--recipe paper --variant plain --init {tmp_path / 'theirs.pth'} --val-query 1"
    ours = torch.load(
        train(data, tmp_path / "run", f"{options} --backbone resnet12").checkpoint(
            "baseline", "best"
        )
    )
    assert_close(ours["embedding"], weights, rtol=0, atol=0)
    assert ours["head"]["scale"] == 7
    with pytest.raises(SystemExit, match="does not fit the backbone"):
        train(data, tmp_path / "conv4", options)


def test_the_paper_recipe():
    mini, cifar = (Settings(recipe="paper").resolved(size) for size in (84, 32))
    assert (mini.shot, mini.label_smoothing, cifar.shot, cifar.label_smoothing) == (15, 0.125, 5, 0)
    plan = [(s.steps, s.batch, s.rate, s.validations, s.val_episodes) for s in cifar.stages()]
    assert plan == [(30_000, 8, 0.1, 30, 2000), (30_000, 8, 0.01, 30, 2000)] and cifar.final.penalty
    assert [s.rate for s in Settings(recipe="paper", variant="film-kme").stages()] == [0.1]


def test_the_papers_label_smoothing_gives_metaoptnets_targets():
    smoothing = Settings(recipe="paper").resolved(84).label_smoothing
    logits, targets = torch.randn(1, 5), torch.tensor([[0.9, 0.025, 0.025, 0.025, 0.025]])
    loss = torch.nn.functional.cross_entropy
    assert_close(loss(logits, torch.tensor([0]), label_smoothing=smoothing), loss(logits, targets))


def test_the_frozen_row_of_table_3_is_what_freeze_gives():
    assert Settings(variant="film-svm-load-fix").stages() == Settings(freeze=True).stages()


def test_metaoptnets_conv_4_checkpoint_is_a_baseline(data, tmp_path):
    weights = Conv4().state_dict()
    theirs = {f"encoder.{key[0]}.block.{key[2:]}": value for key, value in weights.items()}
    torch.save({"embedding": theirs}, tmp_path / "theirs.pth")
    folder = train(data, tmp_path / "run", f"--init {tmp_path / 'theirs.pth'}")
    assert_close(torch.load(folder.checkpoint("baseline", "best"))["embedding"], weights)


def test_a_pretrained_model_sees_its_own_size_and_the_data_keeps_its(data, tmp_path, monkeypatch):
    import timm

    create = timm.create_model  # random weights, so that the test needs no network
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **k: create(name, **k))
    train(data, tmp_path, "--backbone timm/test_vit --pretrained --freeze --val-query 1")
    source, _ = TrainedRun(str(tmp_path), torch.device("cpu")).episodes(Protocol())
    assert source.images.shape[1] == 16
    assert source.batch(np.random.default_rng(0), 1).query_images.shape[-2:] == (160, 160)


def test_help_names_the_layouts_the_download_and_the_variants(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    words = ["<class>/<image>", "downloaded", *(variant.meaning for variant in VARIANTS.values())]
    printed = capsys.readouterr().out
    assert all(word in printed for word in words)


def test_resnet_12_features():
    with torch.no_grad():
        sizes = [
            ResNet12(block)(torch.randn(2, 3, px, px)).shape[1] for px, block in ((32, 2), (84, 5))
        ]
    assert sizes == [2560, 16000]


@pytest.mark.parametrize(("option", "width"), [("pooled", 640), ("third_block", 3840)])
def test_resnet_12_features_with_an_option(option, width):
    assert ResNet12(**{option: True})(torch.randn(2, 3, 32, 32)).shape == (2, width)


def test_dropblock_drops_squares_at_a_rising_rate():
    drop, ones = DropBlock(3, 0.1, ramp_calls=2), torch.ones(64, 64, 10, 10)
    dropped = [(drop(ones) == 0).float().mean().item() for _ in range(3)]
    assert dropped == pytest.approx([0.05, 0.1, 0.1], abs=0.012)
    output = drop(ones)
    assert output.mean() == pytest.approx(1, abs=1e-3) and drop.eval()(ones) is ones
    assert set((output == 0).sum((2, 3)).unique().tolist()).isdisjoint(range(1, 9))


def test_episodes_never_repeat_an_image_or_mix_data_sets(data):
    first = load_split(data, "train")
    doubled = Split(np.tile(first.images, (2, 1, 1, 1)), np.tile(first.labels, 2), first.classes)
    source = Episodes([doubled, load_split(data, "val")], n_way=4, n_shot=4, n_query=20)
    rows = source.draw(np.random.default_rng(0), 30)
    assert torch.equal(rows, source.draw(np.random.default_rng(0), 30))
    assert all(len(source.images[episode].flatten(0, 1).unique(dim=0)) == 96 for episode in rows)
    assert set((rows < len(doubled.images)).float().mean((1, 2)).tolist()) == {0, 1}
    assert (rows // 24 == rows[:, :1] // 24).all()  # a column is a class


def test_each_image_gets_its_own_augmentation():
    preprocess = Preprocess.for_size(32)
    images = torch.randint(256, (32, 32, 3), dtype=torch.uint8).expand(2, 8, 32, 32, 3)
    expected = (images - torch.tensor(preprocess.mean)) / torch.tensor(preprocess.std)
    assert_close(preprocess(images), expected.movedim(-1, -3))
    assert len(preprocess(images, augment=True).flatten(0, 1).unique(dim=0)) == 16


def test_interval():
    assert f"{interval(np.array([1.0, 2, 3, 4]))}" == "2.50 ± 1.27"


def test_mate_wins_the_demo(tmp_path, capsys):
    main(["demo", "--steps", "150", "--picture", str(tmp_path / "demo.svg")])
    accuracies = re.findall(r"  (\d+\.\d\d ± \d\.\d\d)", capsys.readouterr().out)
    texts = list(ElementTree.parse(tmp_path / "demo.svg").getroot().itertext())
    plain, mean, mate, another = (float(accuracy.split()[0]) for accuracy in accuracies)
    assert set(accuracies) <= set(texts) and mate > max(plain, mean, another) + 5


@pytest.mark.skipif(not CIFAR_FS.exists(), reason="needs CIFAR-FS")
def test_real_images(tmp_path):
    folder = train(CIFAR_FS, tmp_path, "--head metaoptnet --steps 10 --val-episodes 20")
    assert folder.metrics()[-1]["val_accuracy"] > 30
