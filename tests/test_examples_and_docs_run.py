import itertools
import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from oracle import clone
from PIL import Image

from mate_plugin import MATEModel, Task
from mate_plugin.heads import R2D2Head

ROOT = Path(__file__).parents[1]
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in p.read_text()
]


@pytest.fixture(autouse=True)
def _small_and_offline(tmp_path, monkeypatch):
    """A tiny network with random weights stands in for every pretrained one."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *_, **kw: create("test_resnet", num_classes=0))
    monkeypatch.chdir(tmp_path)


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", ["metaoptnet", "protonet", "r2d2", "with_easyfsl"])
def test_training_examples(name, data, monkeypatch, capsys):
    net = run_example(name, monkeypatch, data, 2)["net"]
    assert "nan" not in capsys.readouterr().out
    assert all(p.grad is not None for p in net.adapter_parameters())


def test_custom_attention(monkeypatch):
    names = run_example("custom_attention", monkeypatch)
    assert names["embedder"].attention(names["features"], names["labels"]).sum(0).argmax() == 3


def write_colours(root):
    for name, number in itertools.product(("red", "green", "blue"), range(2)):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), name).save(root / name / f"{number}.jpg")
    return root


def test_own_images(tmp_path, monkeypatch, capsys):
    photos = write_colours(tmp_path / "photos")
    run_example("own_images", monkeypatch, photos, photos, "test_resnet")
    assert capsys.readouterr().out == "Accuracy: 100.0%\n"


def test_cards_beats_the_backbone_on_synthetic_cards(tmp_path, monkeypatch, capsys):
    """Each attribute sets one of four brightnesses."""
    words = ("123", ("red", "green", "purple"), ("solid", "empty", "striped"), "abc")
    for values in itertools.product(range(3), repeat=4):
        folder = tmp_path / "cards" / "-".join(w[v] for w, v in zip(words, values, strict=True))
        folder.mkdir(parents=True)
        pixels = np.zeros((8, 8, 3), "uint8") + np.uint8(120 * np.array(values[:3]))
        pixels[::2] //= 1 + 2 * values[3]
        Image.fromarray(pixels).save(folder / "0.png")
    run_example("cards", monkeypatch, tmp_path / "cards", 30, "test_resnet")
    without, with_mate = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert with_mate > without + 5 and (tmp_path / "cards.svg").exists()


class MAML(torch.nn.Module):
    """As much of learn2learn's interface as the recipe uses."""

    def __init__(self, module, lr):
        super().__init__()
        self.module, self.lr = module, lr

    def forward(self, *args):
        return self.module(*args)

    def clone(self):
        return MAML(clone(self.module), self.lr)

    def adapt(self, loss):
        old = list(self.parameters())
        gradients = torch.autograd.grad(loss, old, create_graph=True)
        new = {p: p - self.lr * gradient for p, gradient in zip(old, gradients, strict=True)}
        for module in self.modules():
            module._parameters.update({k: new.get(p) for k, p in module._parameters.items()})


def run_page(page, data, tmp_path, monkeypatch):
    """A block's own asserts are its checks."""
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets" / "cifar-fs").symlink_to(data)
    write_colours(tmp_path / "photos")
    Image.new("RGB", (32, 32), "red").save(tmp_path / "new.jpg")
    if not find_spec("learn2learn"):
        monkeypatch.setitem(sys.modules, "learn2learn.algorithms", SimpleNamespace(MAML=MAML))
    names = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, str(page), "exec"), names)
    if page.name == "README.md":  # too short to carry asserts
        head, features = names["head"], names["backbone"](names["support"])
        assert not torch.allclose(head.weights, R2D2Head().fit(features, names["labels"]).weights)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_code_blocks_run_in_order(page, data, tmp_path, monkeypatch):
    run_page(page, data, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "name", ["README.md", "docs/hosts.md", "docs/refinement.md", "docs/saving.md"]
)
def test_the_pages_fail_if_calls_ignore_the_task(name, data, tmp_path, monkeypatch):
    call = MATEModel._call

    def ignoring(net, method, task, args, kwargs, values=None):
        return call(net, method, None if isinstance(task, Task) else task, args, kwargs)

    monkeypatch.setattr(MATEModel, "_call", ignoring)
    with pytest.raises(AssertionError):
        run_page(ROOT / name, data, tmp_path, monkeypatch)


def test_the_api_page_is_that_of_todays_docstrings():
    script = runpy.run_path(str(ROOT / "docs/api_page.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run `make api`."
