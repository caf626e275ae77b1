"""A score never includes classes that the weights were trained on."""

import json
import shutil

import pytest
import tiny_data
import torch
from commands import SMALL, accuracy, train
from PIL import Image

LEAK = r"of the \d+ test classes have images that"


def own_classes(data, root):
    for folder in data.glob("*/*"):
        shutil.copytree(folder, root / folder.name.upper())
    return root


def lower_case(root):
    for folder in list(root.iterdir()):
        folder.rename(folder.with_name(folder.name.lower()))


def with_a_trained_class(data, root, size=16, kept=24):
    """New classes, and among the test classes one of `data`'s, renamed and saved again."""
    tiny_data.write(root, size, seed=1)
    (root / "test/new").mkdir()
    for file in sorted(data.glob("train/train0/*"))[:kept]:
        image = Image.open(file).resize((size, size))
        image.save(root / f"test/new/{file.stem}.jpg", quality=95, subsampling=0)
    return root


@pytest.fixture(scope="module")
def base(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("base"), "--variant baseline").path


def test_renaming_classes_divides_them_anew(data, tmp_path, capsys):
    root = own_classes(data, tmp_path / "data")
    run = train(root, tmp_path / "run", "--variant baseline").path
    accuracy(capsys, run)
    lower_case(root)
    with pytest.raises(SystemExit, match=LEAK):
        accuracy(capsys, run)


@pytest.mark.parametrize(("size", "kept"), [(16, 24), (40, 24), (16, 6)])
def test_a_class_is_known_by_its_images(data, base, tmp_path, capsys, size, kept):
    other = with_a_trained_class(data, tmp_path, size, kept)
    with pytest.raises(SystemExit, match=f"1 {LEAK}.*'new'"):
        accuracy(capsys, base, f"--data {other} --query 2")
    shutil.rmtree(other / "test/new")
    assert accuracy(capsys, base, f"--data {other}") > 20


def test_training_refuses_a_leak_between_data_sets_or_from_a_checkpoint(data, base, tmp_path):
    other = with_a_trained_class(data, tmp_path / "other")
    copied = shutil.copy(base / "baseline-best.pt", tmp_path / "weights.pt")
    for options in (f"--data {data}", f"--init {base}", f"--init {copied}"):
        with pytest.raises(SystemExit, match=LEAK):
            train(other, tmp_path / "run", options)
    assert not (tmp_path / "run").exists()


def test_a_run_remembers_its_ancestors(data, base, tmp_path, capsys):
    for seed in (2, 3):
        options = f"--init {base} --variant baseline --baseline-steps 1"
        base = train(
            tiny_data.write(tmp_path / f"data{seed}", seed=seed), tmp_path / str(seed), options
        ).path
    with pytest.raises(SystemExit, match=LEAK):
        accuracy(capsys, base, f"--data {with_a_trained_class(data, tmp_path / 'other')}")


def test_a_format_1_run_scores_resumes_and_does_not_leak(data, format_1, tmp_path, capsys):
    root, run = own_classes(data, tmp_path / "data"), tmp_path / "run"
    words = ["--data", root, "--out", run, *SMALL.split()]
    script = f"""
from mate_plugin.reference.cli import main
main({["train", *map(str, words)]})
main({["evaluate", str(run), "--shot", "2", "--episodes", "4"]})
"""
    format_1("-c", script)
    assert torch.load(run / "final-best.pt")["format_version"] == 1
    (before,) = json.loads((run / "results.json").read_text())["results"]
    assert accuracy(capsys, run) == round(before["accuracy"], 2)

    resumed = shutil.copytree(run, tmp_path / "resumed")
    plan = json.loads((resumed / "settings.json").read_text())
    plan["stages"][1]["steps"] = 4
    (resumed / "settings.json").write_text(json.dumps(plan))
    assert train(root, resumed, "--resume").latest("final")["step"] == 4

    renamed = shutil.copytree(root, tmp_path / "renamed")
    lower_case(renamed)
    with pytest.raises(SystemExit, match=LEAK):
        accuracy(capsys, run, f"--data {renamed}")
    lower_case(root)
    with pytest.raises(SystemExit, match="has moved or changed"):
        accuracy(capsys, run)
    assert accuracy(capsys, run, f"--data {tiny_data.write(tmp_path / 'new', seed=1)}") > 20
