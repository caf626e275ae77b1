import re
import runpy
import sys
from pathlib import Path

import pytest
import timm
import torch

ROOT = Path(__file__).parents[1]
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in p.read_text()
]


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(script, data, tmp_path, monkeypatch, capsys):
    create = timm.create_model  # random weights, so that the tests need no network
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **kw: create(name, **kw))
    monkeypatch.setattr(sys, "argv", [str(script), str(data), "2", "test_resnet"])
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(script))
    assert "nan" not in capsys.readouterr().out
    if "net" in names:
        assert all(p.grad is not None for p in names["net"].adapter_parameters())
    else:
        assert names["embedder"].attention(names["features"], names["labels"]).sum(0).argmax() == 3
    for exported in tmp_path.glob("*.pt2"):
        images = names["query"][:3]
        torch.testing.assert_close(
            torch.export.load(exported).module()(images), names["plain"](images)
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_code_blocks_run_in_order(page, data, tmp_path, monkeypatch):
    """A block's own asserts are its checks."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets" / "cifar-fs").symlink_to(data)
    blocks, names = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(compile(block, str(page), "exec"), names)
