"""What MATE is for: the same photos, sorted by number, colour, shading or shape as a task demands.

python examples/cards.py CARDS [STEPS] [BACKBONE]

CARDS has a folder of photos for each of the 81 cards of the game SET, named as 2-red-solid-oval.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.nn import functional as F

from mate_plugin import wrap_backbone
from mate_plugin.reference import labelled_photos, load_backbone

ATTRIBUTES, SPLITS, SHOTS = ("number", "colour", "shading", "shape"), ("train", "val", "test"), 5


class Cards:
    """Each split has 27 cards, with every value of every attribute on 9 of them."""

    def __init__(self, folder, preprocess):
        files, names = labelled_photos(folder)
        self.images, cards = preprocess.read(files), sorted(set(names))
        self.photos = [np.flatnonzero(np.array(names) == card) for card in cards]
        self.words = np.array([card.split("-") for card in cards])
        self.values = np.stack([np.unique(w, return_inverse=True)[1] for w in self.words.T], 1)
        self.split = np.array(SPLITS)[self.values.sum(1) % 3]

    def draw(self, rng, split, attribute, queries=4):
        """3-way: support images, labels, query images, answers. No card is there twice."""
        pools = [(self.split == split) & (self.values[:, attribute] == v) for v in range(3)]
        cards = np.stack([rng.choice(np.flatnonzero(p), SHOTS + queries, False) for p in pools], 1)
        images = self.images[[rng.choice(self.photos[card]) for card in cards.ravel()]]
        labels, n = torch.arange(3).repeat(SHOTS + queries), 3 * SHOTS
        return images[:n], labels[:n], images[n:], labels[n:]

    def batch(self, rng, split, tasks, queries=4):
        episodes = [self.draw(rng, split, a, queries) for a in rng.integers(4, size=tasks)]
        return [torch.stack(part) for part in zip(*episodes, strict=True)]


def logits(net, task, support, labels, query):
    """Ten times the cosine to each class's mean."""
    support, query = (F.normalize(net(x, task=task).float(), dim=-1) for x in (support, query))
    return 10 * query @ F.normalize(F.one_hot(labels).float().mT @ support, dim=-1).mT


def train(net, embed, cards, rng, steps):
    optimizer = torch.optim.AdamW(net.adapter_parameters(), lr=2e-3)
    for _ in range(steps):
        support, labels, query, answers = cards.batch(rng, "train", 4, queries=3)
        found = logits(net, embed(support, labels), support, labels, query)
        optimizer.zero_grad()
        F.cross_entropy(found.mT, answers).backward()
        optimizer.step()


@torch.no_grad()
def picture(net, cards, rng):
    """The test cards, as symbols, on the two principal components of their features."""
    shown, figure = np.flatnonzero(cards.split == "test"), Figure((10, 3.5), layout="constrained")
    tasks = {"Without a task": None}
    for name in ("colour", "shape"):
        episode = cards.draw(rng, "test", ATTRIBUTES.index(name))
        tasks[f"Given 15 photos sorted by {name}"] = net.embed_task(*episode[:2])
    for axis, (title, task) in zip(figure.subplots(1, 3), tasks.items(), strict=True):
        features = F.normalize(net(cards.images[[cards.photos[c][0] for c in shown]], task=task))
        points = torch.linalg.svd(features - features.mean(0), full_matrices=False).U[:, :2]
        for (number, colour, shading, shape), (x, y) in zip(
            cards.words[shown], points, strict=True
        ):
            marker = {"diamond": "d", "oval": "o"}.get(shape, "s")
            fill = {"solid": "full", "empty": "none"}.get(shading, "left")
            across = x + 0.022 * (torch.arange(int(number)) - (int(number) - 1) / 2)
            axis.plot(across, y.expand_as(across), marker, color=colour, fillstyle=fill)
        axis.set(title=title, xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 300
    backbone, preprocess = load_backbone((sys.argv[3:] or ["timm/resnet18.a1_in1k"])[0], 64)
    cards, rng = Cards(Path(sys.argv[1]), preprocess), np.random.default_rng(0)
    net = wrap_backbone(backbone, cards.images[:2], freeze_backbone=True)
    train(net, net.embed_task, cards, rng, steps)

    support, labels, query, answers = cards.batch(rng, "test", 40)
    with torch.no_grad():
        for name, task in {
            "Without MATE": None,
            "With MATE": net.embed_task(support, labels),
        }.items():
            hits = logits(net, task, support, labels, query).argmax(2) == answers
            print(f"{name}: {hits.float().mean():.1%} on cards that training never saw")
    picture(net, cards, rng).savefig("cards.svg")
