"""Format 1, spelt out by its keys. If these tests fail, stored files need a migration."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from stored_models import CASES, backbone_for
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from mate_plugin import DualBatchNorm, Task, load_adapter, wrap_backbone
from mate_plugin.reference import Conv4
from mate_plugin.reference.evaluation.compare import TrainedRun

OPTIONS = """{"include": null, "exclude": null, "select": null, "freeze_backbone": false,
"preset": "default", "fusion": "film", "attention": "svm", "C": 0.1, "epsilon": 1.0,
"solver": "torch", "method": "forward", "example_kwargs": null}"""

PLAN = """{"format_version": 1, "data_checksum": 0,
"settings": {"data": ["cifar-fs"], "backbone": "conv4", "head": "protonet", "recipe": "fast",
"variant": "mate", "pretrained": false, "freeze": false, "init": null, "image_size": 32, "way": 5,
"shot": 5, "query": 6, "label_smoothing": 0.0, "episodes": null, "steps": null,
"baseline_steps": null, "lr": null, "val_episodes": 100, "val_shot": 5, "val_query": 15,
"accumulate": 1, "precision": "bfloat16", "seed": 0},
"stages": [{"name": "final", "steps": 600, "rate": 0.0002, "batch": 4, "optimizer": "adamw",
"schedule": "cosine", "whole_classes": false, "validations": 5, "val_episodes": 100}]}"""


def adapter_tensors(norms, channels, features):
    generators = "film.generators.groups.0"
    tensors = {
        "conditioner.count": torch.tensor(9),
        "conditioner.mean": torch.randn(features) / features,
        "conditioner.projection": torch.randn(4, features),
        f"{generators}.hidden_weight": torch.randn(len(norms), 4, 16),
        f"{generators}.hidden_bias": torch.randn(len(norms), 1, 16),
        f"{generators}.output_weight": torch.randn(len(norms), 16, 2 * channels) / 4,
        f"{generators}.output_bias": torch.randn(len(norms), 1, 2 * channels),
    }
    for norm in norms:
        tensors[f"film.norms.{norm}.second.num_batches_tracked"] = torch.tensor(9)
        for name in ("running_mean", "running_var", "weight", "bias"):
            tensors[f"film.norms.{norm}.second.{name}"] = torch.rand(channels) + 0.5
    return tensors


def test_an_adapter_file_means_what_it_did(tmp_path):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6)).eval()
    images, embedding, stored = torch.randn(4, 3), torch.randn(6), adapter_tensors(["0_1"], 6, 6)
    stored["backbone_sample.0.weight"] = backbone[0].weight.detach().flatten()[::2].clone()
    header = {
        "format_version": 1,
        "options": json.loads(OPTIONS),
        "options_in_code": [],
        "structure": {"features": "6", "layer 1": "6 channels"},
    }
    safetensors.torch.save_file(stored, tmp_path / "adapter", {"mate_plugin": json.dumps(header)})

    part = {key.rpartition(".")[2]: value for key, value in stored.items() if "sample" not in key}
    centred = embedding / embedding.norm() - part["mean"]
    condition = part["projection"] @ centred / (centred @ centred + 1e-4).sqrt()
    hidden = F.leaky_relu(condition @ part["hidden_weight"][0] + part["hidden_bias"][0], 0.1)
    a, b = (hidden @ part["output_weight"][0] + part["output_bias"][0]).chunk(2, 1)
    second = (part[name] for name in ("running_mean", "running_var", "weight", "bias"))
    expected = F.batch_norm(backbone[0](images), *second) * (1 + a.clamp(-1, 1)) + b

    net = load_adapter(backbone, images, tmp_path / "adapter")
    assert_close(net(images, task=Task(embedding)), expected)


def test_a_run_opens_whole(tmp_path):
    adapter = adapter_tensors([f"{i}_{i}_1" for i in range(4)], 64, 256)
    embedding = Conv4().state_dict() | {f"mate.{key}": value for key, value in adapter.items()}
    head = {"scale": torch.tensor([3.0])}
    contents = {"format_version": 1, "embedding": embedding, "head": head, "step": 600}
    torch.save(contents, tmp_path / "final-best.pt")
    (tmp_path / "settings.json").write_text(PLAN)
    (tmp_path / "metrics.jsonl").write_text('{"stage": "final", "step": 600, "val_accuracy": 70}\n')

    model = TrainedRun(str(tmp_path), torch.device("cpu"))
    assert "unfinished" not in model.name
    found = model.network.net.state_dict()
    for key, dual in model.network.net.mate.film.norms.items():
        prefix = f"mate.film.norms.{key}.second."
        found |= {prefix + name: getattr(dual.second, name) for name in dual.first.state_dict()}
    assert_close({key: found[key] for key in embedding}, embedding)
    assert_close(model.network.head.state_dict(), head, rtol=0, atol=0)


WRITER = """
import sys, torch
sys.path.append(sys.argv[2])
from stored_models import CASES, backbone_for
from mate_plugin import DualBatchNorm, wrap_backbone

for name, options in CASES.items():
    net = wrap_backbone(backbone_for(), torch.randn(2, 3, 8, 8), **options).train()
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(4):
        x, labels = torch.randn(2, 4, 3, 8, 8), [[0, 0, 1, 1]] * 2
        optimizer.zero_grad()
        (net(x, support_images=x, support_labels=labels).query - 1).square().mean().backward()
        optimizer.step()
    task = net.eval().embed_task(x, labels).detach()
    net.save_adapter(f"{sys.argv[1]}/{name}.safetensors")
    stored = net.state_dict(), net.unwrap().state_dict(), x, task[[1, 0]], net(x, task=task[[1, 0]])
    torch.save(stored, f"{sys.argv[1]}/{name}.pt")
dual = DualBatchNorm(torch.nn.BatchNorm1d(3))
dual(x[0, 0, 0, :, :3], conditioned=True)
dual.second.weight.data += 1
x = torch.randn(4, 3)
torch.save((dual.state_dict(), x, dual.eval()(x, conditioned=True)), f"{sys.argv[1]}/dual.pt")
"""


def test_files_that_format_1_wrote_give_the_same_outputs(format_1, tmp_path):
    format_1("-c", WRITER, tmp_path, Path(__file__).parent)
    for name, options in CASES.items():
        wrapped, plain, x, task, expected = torch.load(tmp_path / f"{name}.pt")
        (backbone := backbone_for()).load_state_dict(plain)
        net = load_adapter(backbone, x[0], tmp_path / f"{name}.safetensors")
        assert_close(net(x, task=task), expected)
        assert_close(net.embed_task(x, [[0, 0, 1, 1]] * 2).embedding, task.embedding)
        options = options | {"select": None}
        for state in (wrapped, None):  # and once more, after today's code has saved it
            state, net = state or net.state_dict(), wrap_backbone(backbone_for(), x[0], **options)
            net.load_state_dict(state)
            assert_close(net(x, task=net.embed_task(x, [[0, 0, 1, 1]] * 2)[[1, 0]]), expected)
        net = wrap_backbone(backbone_for(), x[0], **options)
        if name == "default":  # as hosts do that keep only the keys that the model has
            with pytest.raises(RuntimeError, match="part of an adapter"):
                net.load_state_dict({k: wrapped.get(k, v) for k, v in net.state_dict().items()})
        net.load_state_dict(net.state_dict() | wrapped)
        assert_close(net(x, task=net.embed_task(x, [[0, 0, 1, 1]] * 2)[[1, 0]]), expected)
    state, x, expected = torch.load(tmp_path / "dual.pt")
    (dual := DualBatchNorm(nn.BatchNorm1d(3)).eval()).load_state_dict(state)
    assert_close(dual(x, conditioned=True), expected)
