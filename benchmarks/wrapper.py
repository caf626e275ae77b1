"""A wrapped model beside the bare backbone calls that MATE needs."""

import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import torch

from mate_plugin import wrap_backbone
from mate_plugin.reference import Conv4, ResNet12

from .measure import DEVICE, ms, peak_bytes, require_same, row, seconds, table


def from_timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=0, **options)


# Backbone, image size, and the tasks, shots and queries of a training step on a CPU.
BACKBONES = {
    "Conv-4, 32 px": (Conv4, 32, (8, 5, 6)),
    "ResNet-12, 32 px": (ResNet12, 32, (2, 3, 3)),
    "ResNet-12, 84 px": (partial(ResNet12, 5), 84, (2, 1, 1)),
}
if find_spec("timm"):
    BACKBONES["ResNet-50, 84 px"] = (partial(from_timm, "resnet50"), 84, (2, 2, 2))
    BACKBONES["ViT-Ti/16, 96 px"] = (
        partial(from_timm, "vit_tiny_patch16_224", img_size=96),
        96,
        (2, 5, 6),
    )


def images(tasks, per_class, size):
    return torch.randn(tasks, 5 * per_class, size, size, 3, device=DEVICE).movedim(-1, 2)


def bare_calls(backbone, support, query):
    """The support set twice and the queries once."""
    return [backbone(x.flatten(0, 1)) for x in (support, support, query)]


def wrapped_calls(net, support, query):
    labels = torch.arange(support.shape[1], device=DEVICE).expand(support.shape[:2]) % 5
    episode = net(query, support_images=support, support_labels=labels)
    return [episode.embedding, episode.support, episode.query]


def step(calls, model, support, query):
    with torch.set_grad_enabled(model.training):
        loss = sum(output.square().mean() for output in calls(model, support, query))
    if model.training:
        loss.backward()
        model.zero_grad()


def cases(name):
    """For each mode: its words in a table, and a step of the backbone and of the wrapped model."""
    build, size, shape = BACKBONES[name]
    backbone = build().to(DEVICE, memory_format=torch.channels_last).eval()
    net = wrap_backbone(backbone, images(1, 1, size)[0])
    for parameter in net.mate.film.generators.parameters():  # trained, but barely
        parameter.data += 1e-9
    small = name == "ResNet-12, 84 px" and DEVICE.type == "cpu"
    shapes = {"eval": (1, 1, 3) if small else (1, 5, 15)}
    shapes["train"] = shape if DEVICE.type == "cpu" else (8, 5, 6)
    for mode, (tasks, shots, queries) in shapes.items():
        support, query = images(tasks, shots, size), images(tasks, queries, size)
        with torch.no_grad():
            found = wrapped_calls(net.eval(), support, query)[2]
            require_same(found.flatten(0, 1), backbone(query.flatten(0, 1)), 1e-3)
        net.train(mode == "train")
        yield (
            (name, mode, f"{tasks}, {shots}, {queries}"),
            partial(step, bare_calls, backbone, support, query),
            partial(step, wrapped_calls, net, support, query),
        )


def overhead():
    table("Wrapped model", "backbone", "mode", "tasks, shot, query", "bare", "time", "peak memory")
    for name in BACKBONES:
        for words, *sides in cases(name):
            (bare, ours), (light, heavy) = seconds(*sides, budget=8), map(peak_bytes, sides)
            row(*words, ms(bare), f"{ours / bare:.2f}×", f"{heavy / light:.2f}×")


def compiled():
    columns = ("mode", "tasks, shot, query", "bare", "wrapped", "bare, compiled")
    table("torch.compile", "backbone", *columns, "wrapped, compiled")
    for words, *sides in cases("ResNet-12, 32 px"):
        for calls, model, *inputs in [side.args for side in sides]:
            sides.append(partial(step, calls, torch.compile(model, dynamic=False), *inputs))
            sides[-1]()
        bare, *others = seconds(*sides, budget=16)
        row(*words, ms(bare), *(f"{taken / bare:.2f}×" for taken in others))


def specialized():
    table("specialize(task)", "backbone", "bare", "time")
    for name in ("Conv-4, 32 px", "ResNet-12, 32 px"):
        backbone, x = BACKBONES[name][0]().to(DEVICE).eval(), images(1, 4, 32)[0]
        net = wrap_backbone(backbone, x)
        with torch.no_grad():
            plain = net.specialize(net.embed_task(x, torch.arange(20) % 5))
            require_same(plain(x), backbone(x), 1e-3)
            bare, ours = seconds(partial(backbone, x), partial(plain, x), budget=4)
        row(name, ms(bare), f"{ours / bare:.2f}×")


def importing():
    code = "import time, torch; t = time.time(); import mate_plugin; print(time.time() - t)"
    times = sorted(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    print(f"\nimport mate_plugin, after import torch: {ms(times[2])}")
