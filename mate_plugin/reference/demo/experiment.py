"""Train one backbone plain and wrapped for equally long, and compare them."""

import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ...heads import ProtoNetHead
from ..backbones import conv_block
from ..data import Batch
from ..evaluation.compare import paired_table
from ..network import BackboneWithHead
from ..scoring import interval
from ..settings import VARIANTS, StagePlan
from ..training.step import TrainingStep
from .images import SIZE, CueImages
from .picture import TITLE
from .picture import picture as draw_picture

_TEST_EPISODES = 600
_MODELS = {"plain": "plain", "mean embedding": "mean", "MATE": "mate"}


def run_demo(picture: Path = Path("mate-demo.svg"), steps: int = 600, seed: int = 0) -> None:
    if not picture.parent.is_dir():
        raise ValueError(f"There is no folder {picture.parent} for the picture.")
    if picture.exists() and TITLE.encode() not in picture.read_bytes():
        raise ValueError(f"{picture} exists, and is not the demo's. Choose another --picture.")
    print("Synthetic images: shape, colour or texture decides the class, depending on the task.")
    train, test = CueImages(test=False, n_query=3), CueImages(test=True, n_query=10)
    torch.manual_seed(seed)
    backbone = nn.Sequential(conv_block(3, 24), conv_block(24, 32), conv_block(32, 48))
    backbone.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    backbone.to(memory_format=torch.channels_last)
    shared = BackboneWithHead(backbone, ProtoNetHead(), normalize=True)
    shared.head.scale.data.fill_(4)
    _fit(
        "shared start", shared, StagePlan("baseline", steps // 2 + 1, 3e-3, 4, "adamw"), train, seed
    )

    episodes = test.batch(np.random.default_rng([seed, 1]), _TEST_EPISODES)
    scores = {}
    for name, variant in _MODELS.items():
        network = copy.deepcopy(shared)
        network.wrap(VARIANTS[variant], torch.zeros(2, 3, SIZE, SIZE))
        _fit(name, network, StagePlan("final", steps, 5e-3, 4, "adamw"), train, seed)
        scores[name] = _score(network, episodes)
    scores["MATE, another task's"] = _score(network, episodes, other_task=True)

    print(f"\n5-way 5-shot on unseen classes, {_TEST_EPISODES} episodes, % ± 95% interval")
    print(*paired_table(list(scores), list(scores.values())), sep="\n")
    lead = interval(scores["MATE"] - scores["mean embedding"])
    print(f"  MATE against the mean embedding: {lead:+}")
    picture.write_text(draw_picture(test, scores), encoding="utf-8")
    print(f"Picture: {picture}")


def _fit(
    name: str, network: BackboneWithHead, stage: StagePlan, images: CueImages, seed: int
) -> None:
    training = TrainingStep(network, stage, images.batch, seed)
    print(f"Training {name:<15}", end="", flush=True)
    for step in range(stage.steps):
        training.step(step)
        if 20 * (step + 1) // stage.steps > 20 * step // stage.steps:
            print(".", end="", flush=True)
    print(f" {stage.steps} steps")


@torch.no_grad()
def _score(network: BackboneWithHead, episodes: Batch, other_task: bool = False) -> np.ndarray:
    network.eval()
    accuracies = []
    for support, labels, query, answers in zip(*(part.split(10) for part in episodes), strict=True):
        if other_task:
            task = network.net.embed_task(support.roll(1, 0), labels)  # type: ignore[operator]
            logits = network.logits(
                network.net(query, task=task), network.net(support, task=task), labels
            )
        else:
            logits, _ = network.episode(Batch(support, labels, query, answers))
        accuracies.append((logits.argmax(2) == answers).double().mean(1))
    return 100 * torch.cat(accuracies).numpy()
