import pytest
import tiny_data
import torch
from commands import contents, train, train_until
from torch.testing import assert_close

from mate_plugin.reference import load_run
from mate_plugin.reference.network import BackboneWithHead

BASELINE = "--variant baseline --rotations"


@pytest.fixture(scope="module")
def teacher(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("teacher"), f"{BASELINE} --steps 8")


def test_half_of_the_loss_is_the_teachers(data, teacher, tmp_path, monkeypatch):
    net, before = load_run(teacher.path).net, contents(teacher.path)
    last = torch.load(teacher.checkpoint("baseline", "best"))["classifier"]
    forward, checked = BackboneWithHead.forward, []

    def checking(self, images, *rest):
        loss, accuracy = forward(self, images, *rest)
        features = net(images, task=None)
        theirs = 10 * features / features.norm(dim=1, keepdim=True) @ last["weight"].T
        ours = self.classify(images)
        p, q = ((theirs + last["bias"]) / 4).softmax(1), (ours / 4).softmax(1)
        hard = -ours.log_softmax(1).gather(1, rest[-1][:, None]).mean()
        assert_close(loss, (hard + 16 * (p * (p / q).log()).sum(1).mean()) / 2)
        checked.append(loss)
        return loss, accuracy

    monkeypatch.setattr(BackboneWithHead, "forward", checking)
    train(data, tmp_path, f"{BASELINE} --precision float32 --teacher {teacher.path}")
    assert len(checked) >= 2 and contents(teacher.path) == before


def test_a_student_resumes_to_the_same_weights(data, teacher, tmp_path):
    options = f"{BASELINE} --teacher {teacher.path} --steps 3 --save-every 0 --resume"
    train_until("baseline", 2, data, tmp_path / "broken", options)
    runs = (train(data, tmp_path / name, options) for name in ("broken", "whole"))
    assert_close(*(run.latest("baseline")["embedding"] for run in runs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "this run in --rotations"),
        ("--rotations --image-size 32", "this run in --image-size"),
        ("--recipe paper", "trains a baseline"),
        ("--rotations --teacher nowhere", "is not a run"),
    ],
)
def test_an_unfit_teacher_is_refused(data, teacher, tmp_path, options, cause):
    with pytest.raises(SystemExit, match=cause):
        train(data, tmp_path, f"--teacher {teacher.path} {options}")
    assert not contents(tmp_path)


def test_a_teacher_of_other_images_is_refused(teacher, tmp_path):
    other = tiny_data.write(tmp_path / "data", seed=1)
    with pytest.raises(SystemExit, match="this run in --data"):
        train(other, tmp_path / "run", f"{BASELINE} --teacher {teacher.path}")


def test_an_unfinished_teacher_is_refused(data, tmp_path):
    train_until("baseline", 2, data, tmp_path / "teacher", "--steps 3 --save-every 0")
    with pytest.raises(SystemExit, match="has not finished"):
        train(data, tmp_path / "run", f"--teacher {tmp_path / 'teacher'}")
