"""The accuracy tables of docs/refinement.md, from folders of classes.

python -m benchmarks.refinement FOLDER ... --out runs/refinement [--rows NAME ...] [--conv4 RUN]

Each pair of episodes is saved as it ends. Run it again to resume, or once for each core.
"""

import argparse
import functools
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from mate_plugin import Task, wrap_backbone
from mate_plugin.augment import jiggle
from mate_plugin.reference import Preprocess, interval
from mate_plugin.reference.data.folders import read_classes
from mate_plugin.reference.data.pixels import Levels, read_rgb
from mate_plugin.reference.data.tree import subfolders
from mate_plugin.reference.evaluation.compare import TrainedRun
from mate_plugin.reference.memory import keep_freed_memory
from mate_plugin.refine import STEPS

from .baselines import ALL_WEIGHTS, FEW_STEPS, LORA, class_means, fine_tuned, ridge
from .measure import DEVICE, kept, row, table

IMAGENET = Preprocess((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), 0)


@dataclass(frozen=True)
class Row:
    backbone: str = "resnet18"
    size: int = 96
    way: int = 5
    shot: int = 5
    pairs: int = 10  # of episodes, in each domain
    methods: tuple[str, ...] = ("refined",)


CONTROLS = ("refined", "another task's", "class means")
RATES = [f"all weights {r}" for r in ("1e-4", "3e-4", "1e-3")]
RATES += [f"LoRA {r}" for r in ("1e-3", "3e-3", "1e-2")]
FEWER_STEPS = [f"steps {count}" for count in (3, 4, 6, 12)]
ROWS = {
    "5-shot": Row(pairs=10, methods=CONTROLS),
    "1-shot": Row(shot=1, pairs=15, methods=CONTROLS),
    "baselines": Row(
        pairs=2, methods=("refined", f"steps {FEW_STEPS}", "views", ALL_WEIGHTS, LORA)
    ),
    "20-way": Row(way=20, pairs=1),
    "20-shot": Row(shot=20, pairs=2),
    "224-px": Row(size=224, pairs=2),
    "resnet50": Row("resnet50", pairs=2),
    "dinov2": Row("dinov2", 224, pairs=2),
}
ON_REQUEST = {
    "conv4-5-shot": Row("conv4", 32, pairs=150),
    "conv4-1-shot": Row("conv4", 32, shot=1, pairs=150),
    "rates": Row(pairs=1, methods=("refined", *RATES)),
    "steps": Row(pairs=2, methods=("refined", *FEWER_STEPS, ALL_WEIGHTS, LORA)),
}


class Pooled(torch.nn.Module):
    def __init__(self, name):
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained(name)

    def forward(self, images):
        return self.model(images).pooler_output


@functools.cache
def wrapped(name, size, conv4=None):
    import timm

    backbone = {
        "resnet18": lambda: timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0),
        "resnet50": lambda: timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0),
        "dinov2": lambda: Pooled("facebook/dinov2-small"),
        "conv4": lambda: TrainedRun(f"{conv4}:baseline", DEVICE).network.net,
    }[name]().to(DEVICE, memory_format=torch.channels_last)
    return wrap_backbone(backbone.eval(), torch.zeros(2, 3, size, size, device=DEVICE))


@functools.cache
def classes_in(folder):
    return [images.files for images in read_classes(subfolders(folder)).values()]


def pair_of_episodes(folder, setting, number):
    """Their classes are distinct, as far as the domain has enough. A class has up to 15 queries."""
    classes, rng = classes_in(folder), np.random.default_rng([number, *folder.name.encode()])
    order = rng.permutation(len(classes))
    preprocess = Preprocess.for_size(32) if setting.backbone == "conv4" else IMAGENET
    for chosen in (order[: setting.way], order[-setting.way :]):
        count = min(setting.shot + 15, *(len(classes[c]) for c in chosen))
        files = np.stack([rng.choice(classes[c], count, replace=False) for c in chosen], 1).ravel()
        levels = functools.partial(Levels.of, files)
        pixels = np.stack([read_rgb(file, setting.size, levels) for file in files])
        images = preprocess(torch.from_numpy(pixels)).to(DEVICE)
        yield images, torch.arange(setting.way, device=DEVICE).repeat(count)


@torch.no_grad()
def features_of(model, images):
    return torch.cat([model(chunk) for chunk in images.split(25)])


def accuracies(folder, setting, number, conv4):
    net, n, scores = wrapped(setting.backbone, setting.size, conv4), setting.way * setting.shot, []
    episodes = list(pair_of_episodes(folder, setting, number))
    with torch.no_grad():
        tasks = [net.refine(net.embed_task(x[:n], y[:n]), x[:n], y[:n]) for x, y in episodes]
    for (images, labels), own, other in zip(episodes, tasks, tasks[::-1], strict=True):
        frozen, found = features_of(net.unwrap(), images), {}
        for method in ("control", *setting.methods):
            head, features, views = class_means if method == "class means" else ridge, frozen, 1
            if method in ("refined", "another task's"):
                model = net.conditioned(own if method == "refined" else other)
                features = features_of(model, images)
            elif method.startswith("steps"):
                steps = int(method.split()[-1])
                task = net.refine(Task(own.embedding), images[:n], labels[:n], steps=steps)
                features = features_of(net.conditioned(task), images)
            elif method == "views":
                views = 1 + STEPS
                more = jiggle(images[:n].repeat(STEPS, 1, 1, 1), torch.Generator().manual_seed(0))
                features = torch.cat([features_of(net.unwrap(), more), frozen])
                head = functools.partial(ridge, strength=0.3 * views)
            elif method.startswith(("all weights", "LoRA")):
                model = fine_tuned(method, net.unwrap(), images[:n], labels[:n])
                features = features_of(model, images)
            logits = head(features[: views * n], labels[:n].repeat(views), features[views * n :])
            found[method] = 100 * (logits.argmax(1) == labels[n:]).float().mean().item()
        scores.append(found)
    return scores


def measure(name, setting, folders, out, conv4):
    """Domain by domain within each round, so that a run cut short is still balanced."""
    jobs, domains, results = {}, [], defaultdict(list)
    large_enough = [
        folder
        for folder in folders
        if len(classes_in(folder)) >= setting.way
        and min(map(len, classes_in(folder))) > setting.shot
    ]
    for number in range(setting.pairs):
        for folder in large_enough:
            domains.append(
                f"{folder.parent.name}-" * (folder.name in ("val", "test")) + folder.name
            )
            scores = functools.partial(accuracies, folder, setting, number, conv4)
            jobs[out / f"{name}.{domains[-1]}.{number}.json"] = scores
    for domain, pair in zip(domains, kept(jobs).values(), strict=True):
        results[domain] += pair
    return results


def report(name, setting, results):
    table(
        f"{name}: each method minus the control", "domain", "episodes", "control", *setting.methods
    )
    everything = [episode for episodes in results.values() for episode in episodes]
    for domain, episodes in (results | {"all": everything}).items():
        control = np.array([episode["control"] for episode in episodes])
        gains = (np.array([e[method] for e in episodes]) - control for method in setting.methods)
        cells = ("{:+.1f} ± {:.1f}".format(*interval(gain)) for gain in gains)
        row(domain, len(episodes), f"{control.mean():.1f}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path, help="each with a subfolder a class")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS | ON_REQUEST)
    parser.add_argument("--pairs", type=int, help="pairs of episodes in each domain")
    parser.add_argument("--conv4", metavar="RUN", help="the run that the conv4 rows refine")
    options = parser.parse_args()
    keep_freed_memory()
    for name in options.rows:
        setting = (ROWS | ON_REQUEST)[name]
        setting = replace(setting, pairs=options.pairs or setting.pairs)
        if results := measure(name, setting, options.folders, options.out, options.conv4):
            report(name, setting, results)


if __name__ == "__main__":
    main()
