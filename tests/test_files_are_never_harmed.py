"""The command touches only its own files, never overwrites work, and notices damage."""

import shutil

import pytest
import torch
from commands import accuracy, contents, train

from mate_plugin.reference.cli import main


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("finished")).path


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize("resume", ["", "--resume"])
@pytest.mark.parametrize("settings", ['{"theme": "dark"}', "[]", "not JSON"])
def test_a_users_own_settings_are_left_alone(data, tmp_path, settings, resume):
    (tmp_path / "settings.json").write_text(settings)
    (tmp_path / "metrics.jsonl").write_text("{}\n")
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="holds other files"):
        train(data, tmp_path, resume)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data mistyped", "does not exist"),
        ("--init mistyped.pt", "mistyped.pt"),
        ("--backbone timm/resnet18.typo", "no weights.*resnet18.a1_in1k"),
        ("--backbone timm/inception_v3", "cannot take images of 16 px.*--image-size 299"),
        ("--image-size 8", "needs 16 px"),
        ("--accumulate 2", "final stage's batch of 1 does not divide"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(data, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        train(data, tmp_path / "run", options)
    assert not (tmp_path / "run").exists()


def test_a_finished_run_needs_only_its_best_checkpoints(data, run, capsys):
    expected = accuracy(capsys, run)
    for path in run.glob("*-latest.pt"):
        path.unlink()
    before = contents(run)
    train(data, run, "--resume")
    assert contents(run) == before
    (run / "metrics.jsonl").unlink()
    assert accuracy(capsys, run) == expected


def test_an_unfinished_stage_without_its_latest_checkpoint_keeps_its_best(data, tmp_path):
    folder = train(data, tmp_path, "--variant baseline")
    settings, (stage,) = folder.plan()
    folder.write_plan(settings, [type(stage)(**vars(stage) | {"steps": 4})], folder.data_checksum())
    folder.checkpoint("baseline", "latest").unlink()
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=r"latest\.pt is missing.*would overwrite"):
        train(data, tmp_path, "--variant baseline --resume")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("damage", [b"", b'{"stage": "fin', b"\0\xff\n[]\n"])
def test_damaged_logs_do_not_block_scoring(run, capsys, damage):
    expected = accuracy(capsys, run)
    for name in ("metrics.jsonl", "results.json"):
        (run / name).write_bytes(damage)
    assert accuracy(capsys, run) == expected
    main(["plot", str(run), "--episodes", "4"])
    assert (run / "results.json").read_bytes() == damage


@pytest.mark.parametrize("place", [0, 0.01, 0.3, 0.6, 0.999])
def test_a_zeroed_block_is_noticed(run, capsys, place):
    stored = bytearray((run / "final-best.pt").read_bytes())
    start = int(place * (len(stored) - 4096))
    stored[start : start + 4096] = bytes(4096)
    (run / "final-best.pt").write_bytes(stored)
    with pytest.raises(SystemExit, match=r"final-best\.pt is damaged"):
        accuracy(capsys, run)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_a_stage_that_does_harm_ends_where_it_started(data, tmp_path, capsys, recipe):
    options = f"--recipe {recipe} --head protonet --baseline-steps 20 --steps 3 --lr 30"
    folder = train(data, tmp_path, f"{options} --val-episodes 10")
    assert "final stage gained nothing" in capsys.readouterr().out
    assert torch.load(folder.checkpoint("final", "best"))["step"] == 0
    assert accuracy(capsys, tmp_path) == accuracy(capsys, f"{tmp_path}:baseline")


def test_the_demo_does_not_overwrite_another_picture(tmp_path):
    (tmp_path / "mine.svg").write_text("<svg/>")
    with pytest.raises(SystemExit, match="is not the demo's"):
        main(["demo", "--picture", str(tmp_path / "mine.svg")])


def test_a_run_is_not_put_among_the_classes(data):
    with pytest.raises(SystemExit, match="would be read as data"):
        train(data, data / "train" / "run")
