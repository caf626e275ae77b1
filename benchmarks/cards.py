"""The table of docs/results.md for tasks in which the deciding attribute changes.

python -m benchmarks.cards CARDS --out runs/cards [--split val]

Each model's scores are saved as it ends. Run it again to resume, or once for each core.
"""

import argparse
import copy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from examples.cards import Cards, logits, train
from mate_plugin import Task, wrap_backbone
from mate_plugin._torch.precision import fast_precision
from mate_plugin.reference import interval, load_backbone
from mate_plugin.reference.memory import keep_freed_memory

from .measure import kept, row, table

BATCHES, REFINED_BATCHES, TASKS = 50, 5, 4


def blind(net, support, labels):
    return Task(torch.zeros(len(support), net.mate.interface.feature_dim))


@torch.no_grad()
def variance_share(net, support, labels):
    """Of each feature, between the classes. It needs no SVM."""
    features, targets = net(support, task=None).float(), F.one_hot(labels).float()
    centred = features - features.mean(1, keepdim=True)
    means = (targets / targets.sum(1, keepdim=True)).mT @ centred
    return Task(means.square().mean(1) / (centred.square().mean(1) + 1e-8))


def embedded(net, support, labels):
    return net.embed_task(support, labels)


MODELS = {
    "Task-blind FiLM": ("auto", blind),
    "No adapter": ("auto", blind),
    "The plain mean": ("uniform", embedded),
    "The paper's embedding": ("svm", embedded),
    "Each feature's share of variance": ("auto", variance_share),
    "MATE": ("auto", embedded),
}


def scores(name, seed, backbone, cards, split):
    """Of the model, and of its variants at test time."""
    torch.manual_seed(seed)
    attention, embed = MODELS[name]
    options = {"attention": attention, "freeze_backbone": True}
    net = wrap_backbone(copy.deepcopy(backbone), cards.images[:2], **options)
    if name != "No adapter":
        with fast_precision(cards.images, True):
            train(net, partial(embed, net), cards, np.random.default_rng(seed), 300)
    found, rng = {}, np.random.default_rng(1000)
    with torch.no_grad():
        for number in range(BATCHES):
            support, labels, query, answers = cards.batch(rng, split, TASKS)
            tasks = {name: embed(net, support, labels)}
            if name == "MATE":
                tasks["MATE, with another task's embedding"] = tasks[name][[*range(1, TASKS), 0]]
            if name in ("MATE", "No adapter") and number < REFINED_BATCHES:
                tasks[f"{name}, refined"] = net.refine(tasks[name], support, labels)
            for variant, task in tasks.items():
                hits = logits(net, task, support, labels, query).argmax(2) == answers
                found.setdefault(variant, []).extend((100 * hits.float().mean(1)).tolist())
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cards", type=Path, help="a folder for each card")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--split", choices=("val", "test"), default="test")
    options = parser.parse_args()
    keep_freed_memory()
    backbone, preprocess = load_backbone("timm/resnet18.a1_in1k", 64)
    backbone.to(memory_format=torch.channels_last)
    cards, results = Cards(options.cards, preprocess), {}
    jobs = {
        options.out / f"{options.split}.{number}.{seed}.json": partial(
            scores, name, seed, backbone, cards, options.split
        )
        for number, name in enumerate(MODELS)
        for seed in range(3 if name in ("MATE", "Task-blind FiLM") else 1)
    }
    for found in kept(jobs).values():
        for variant, accuracies in found.items():
            results.setdefault(variant, []).append(accuracies)
    table("3-way 5-shot", "model", "episodes", "accuracy", "each seed", "difference", "from")
    for variant, seeds in results.items():
        base = variant.partition(",")[0] if "," in variant else "Task-blind FiLM"
        mean = np.mean(seeds, 0)
        difference = interval(mean - np.mean(results[base], 0)[: len(mean)])
        each = ", ".join(f"{np.mean(one):.1f}" for one in seeds)
        row(
            variant,
            len(mean),
            f"{mean.mean():.1f}",
            each,
            "{:+.1f} ± {:.1f}".format(*difference),
            base,
        )


if __name__ == "__main__":
    main()
