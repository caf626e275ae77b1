"""The command, on runs that are small enough for a test."""

import re

from mate_plugin.reference.cli import main
from mate_plugin.reference.training.folder import RunFolder

SMALL = "--backbone conv4 --episodes 1 --shot 2 --query 2 --val-episodes 2 --steps 2"


def train(data, out, options=""):
    main(["train", "--data", str(data), "--out", str(out), *f"{SMALL} {options}".split()])
    return RunFolder(out)


def accuracy(capsys, run, options=""):
    capsys.readouterr()
    main(["evaluate", str(run), "--shot", "2", "--episodes", "4", *options.split()])
    return float(re.findall(r"(\d+\.\d+) ±", capsys.readouterr().out)[0])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
