"""The cost of refinement, and of the commands that rest on it."""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from mate_plugin import Task
from mate_plugin._torch.precision import fast_precision
from mate_plugin.reference import labelled_photos
from mate_plugin.reference.photos.model import PhotoModel
from mate_plugin.reference.photos.predict import write_predictions
from mate_plugin.refine import STEPS

from .baselines import ALL_WEIGHTS, FEW_STEPS, LORA, fine_tuned
from .measure import DEVICE, ms, peak_bytes, row, seconds, table
from .refinement import wrapped


def support_set(way, shot, size):
    images = torch.randn(way * shot, size, size, 3, device=DEVICE).movedim(-1, 1)
    return images, torch.arange(way, device=DEVICE).repeat(shot)


def refining(net, images, labels, **options):
    task = Task(torch.ones(net.mate.interface.feature_dim))
    return partial(net.refine, task, images, labels, **options)


def its_passes(net, refine):
    """The same calls of the bare backbone, in the same precision, with gradients for its norms."""
    backbone, calls = net.unwrap().requires_grad_(False), []
    hook = backbone.register_forward_pre_hook(
        lambda _, args: calls.append((args[0], torch.is_grad_enabled()))
    )
    refine()
    hook.remove()
    for site in net.mate.film.sites:
        backbone.get_submodule(site.path).requires_grad_()

    def passes():
        for images, backward in calls:
            with torch.set_grad_enabled(backward), fast_precision(images, True):
                features = backbone(images)
            if backward:
                features.sum().backward()

    return passes


def refinement():
    table("refine, beside its passes", "backbone", "way, shot", "time", "ratio", "peak memory")
    for name, size, way, shot, steps in (
        ("resnet18", 96, 5, 5, STEPS),
        ("resnet18", 96, 5, 1, STEPS),
        ("resnet18", 96, 100, 20, STEPS),
        ("dinov2", 224, 5, 5, FEW_STEPS),
    ):
        net, inputs = wrapped(name, size), support_set(way, shot, size)
        refine = refining(net, *inputs, steps=steps)
        bare, ours = seconds(its_passes(net, refine), refine, rounds=2)
        memory = f"{peak_bytes(refining(net, *inputs, steps=2)) / 1e6:.0f} MB"
        row(
            f"{name}, {size} px, {steps} steps",
            f"{way}, {shot}",
            ms(ours),
            f"{ours / bare:.2f}×",
            memory,
        )

    table(
        "ResNet-18, 96 px, 5-way 5-shot",
        "method",
        "time",
        "beside refine",
        f"beside {FEW_STEPS} steps",
    )
    net, inputs = wrapped("resnet18", 96), support_set(5, 5, 96)
    methods = {
        name: partial(fine_tuned, name, net.unwrap(), *inputs) for name in (ALL_WEIGHTS, LORA)
    }
    ours = [refining(net, *inputs, steps=steps) for steps in (STEPS, FEW_STEPS)]
    usual, few, *others = seconds(*ours, *methods.values(), rounds=2)
    for name, taken in zip(methods, others, strict=True):
        row(name, ms(taken), f"{taken / usual:.1f}×", f"{taken / few:.1f}×")


def write_photos(folder, classes, each):
    rng = np.random.default_rng(0)
    for label in range(classes):
        (folder / str(label)).mkdir(parents=True)
        for number in range(each):
            picture = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
            picture.resize((640, 480)).save(folder / f"{label}/{number}.jpg")
    return folder


def command(*words):
    """The wall time and the peak resident memory of a whole process, on Linux.

    getrusage would give this process's peak, which a child inherits.
    """
    code = "import sys; from mate_plugin.reference.cli import main; main(sys.argv[1:]); "
    code += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", code, *words], check=True, capture_output=True)
    return f"{time.perf_counter() - start:.0f} s", f"{int(done.stdout.split()[-1]) / 2**20:.1f} GB"


def photos():
    wrapped("dinov2", 224)  # the download
    table("The commands", "command", "classes, photos of each", "time", "peak memory")
    with tempfile.TemporaryDirectory() as name:
        for classes, each in ((10, 5), (100, 5), (10, 50)):
            folder = write_photos(Path(name, f"{classes}x{each}"), classes, each)
            row("fit", f"{classes}, {each}", *command("fit", folder, "--out", f"{folder}.model"))
            if classes == 10:
                row("predict", f"{classes}, {each}", *command("predict", f"{folder}.model", folder))
        model, folder = PhotoModel.load(Path(name, "10x5.model"), DEVICE), Path(name, "10x5")

        images = model.preprocess.read(labelled_photos(folder)[0]).to(DEVICE)
        backbone = model.classifier.backbone.to(DEVICE)
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
            bare, ours = seconds(
                lambda: [backbone(batch) for batch in images.split(8)],
                partial(write_predictions, model, [folder], 8),
            )
    print(f"\npredict, decoding included, beside the bare backbone: {ours / bare:.2f}×")
