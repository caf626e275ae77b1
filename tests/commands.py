"""The command, on runs that are small enough for a test."""

import re

import pytest

from mate_plugin.reference.cli import main
from mate_plugin.reference.training.folder import RunFolder
from mate_plugin.reference.training.step import TrainingStep

SMALL = "--backbone conv4 --episodes 1 --shot 2 --query 2 --val-episodes 2 --steps 2"


def train(data, out, options=""):
    main(["train", "--data", str(data), "--out", str(out), *f"{SMALL} {options}".split()])
    return RunFolder(out)


def train_until(stage, stop, data, out, options):
    """A run that is interrupted at step `stop` of `stage`."""
    step = TrainingStep.step

    def interrupted(self, number):
        if (self.stage.name, number) == (stage, stop):
            raise InterruptedError
        return step(self, number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(TrainingStep, "step", interrupted)
        train(data, out, options)


def accuracy(capsys, run, options=""):
    capsys.readouterr()
    main(["evaluate", str(run), "--shot", "2", "--episodes", "4", *options.split()])
    return float(re.findall(r"(\d+\.\d+) ±", capsys.readouterr().out)[0])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
