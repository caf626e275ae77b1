import sys

import pytest
import torch
from commands import train
from torch import nn

from mate_plugin.reference import memory
from mate_plugin.reference.training import run


def test_accumulation_bounds_every_call_of_the_backbone(data, tmp_path):
    rows = []

    def note(module, args):
        if isinstance(module, nn.Conv2d):
            rows.append(len(args[0]))

    with nn.modules.module.register_module_forward_pre_hook(note):
        train(data, tmp_path, "--episodes 16 --accumulate 16")
    assert max(rows) == 5 * 2


def test_the_data_is_put_together_once(data, tmp_path, monkeypatch):
    built, episodes = [], run.Episodes
    monkeypatch.setattr(run, "Episodes", lambda *a, **k: built.append(a) or episodes(*a, **k))
    train(data, tmp_path)
    assert len(built) == 2  # training and validation


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_a_final_stage_that_cannot_fit_is_found_before_the_baseline(data, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_free_bytes", lambda: 2**29)
    train(data, tmp_path / "small", "--device cpu")
    with pytest.raises(SystemExit, match=r"out of memory.*--accumulate"):
        train(data, tmp_path / "run", "--episodes 8000 --device cpu")
    assert not (tmp_path / "run").exists()
    assert torch.empty(2**30, dtype=torch.uint8).numel()  # the limit is gone again
