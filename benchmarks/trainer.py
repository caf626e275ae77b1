"""The reference trainer and its scoring, on synthetic images."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from mate_plugin.reference import Batch, Episodes, Split
from mate_plugin.reference.network import plain_network, wrap_for_final_stage
from mate_plugin.reference.scoring import score
from mate_plugin.reference.settings import Settings
from mate_plugin.reference.training.step import TrainingStep
from mate_plugin.reference.training.world import World

from .measure import DEVICE, ms, once, require_same, row, seconds, table
from .wrapper import bare_calls, step


def episodes(n_query):
    """As many images as CIFAR-FS's test split."""
    pixels = np.random.default_rng(0).integers(256, size=(12_000, 32, 32, 3), dtype=np.uint8)
    split = Split(pixels, np.arange(20).repeat(600), tuple(map(str, range(20))))
    return Episodes(split, n_query=n_query, device=DEVICE)


def network_for(settings):
    network = plain_network(settings).to(DEVICE)
    wrap_for_final_stage(network, settings)
    return network


def whole_step():
    columns = ("episodes", "bare calls", "whole step", "speed-up", "data's share")
    table("The trainer's step, with MATE", "backbone, recipe, precision", *columns)
    source, cuda = episodes(6), DEVICE.type == "cuda"
    cases = [Settings(backbone="conv4"), Settings()]
    if cuda or torch.cpu.get_capabilities().get("avx512_bf16"):
        cases = [replace(settings, precision="bfloat16") for settings in cases] + cases
    if cuda:
        cases.append(Settings(recipe="paper", precision="bfloat16"))
    for settings in cases:
        stage, draw = settings.stages()[-1], partial(source.batch, augment=True)
        trainer = TrainingStep(
            network_for(settings), stage, draw, 0, World(DEVICE), 1, settings.precision
        )
        sample = partial(draw, np.random.default_rng(0), stage.batch)
        support, _, query, _ = (part.contiguous() for part in sample())
        plain = plain_network(settings).net.to(DEVICE, memory_format=torch.contiguous_format)
        sides = partial(step, bare_calls, plain, support, query), partial(trainer.step, 0), sample
        bare, ours, data = seconds(*sides, budget=5, rounds=2)
        name = f"{settings.backbone}, {settings.recipe}, {settings.precision}"
        row(name, stage.batch, ms(bare), ms(ours), f"{bare / ours:.2f}×", f"{data / ours:.1%}")


@torch.no_grad()
def one_by_one(network, source, rows):
    accuracies = []
    for episode in rows.split(1):
        batch = Batch.of(source.preprocess(source.images[episode]), source.n_shot)
        hits = network.eval().episode(batch)[0].argmax(2) == batch.query_labels
        accuracies.append(100 * hits.double().mean().item())
    return np.array(accuracies)


def scoring():
    columns = ("one by one", "ours", "speed-up", "backbone images")
    table("Scoring 1000 episodes, Conv-4", "model", *columns)
    source, settings = episodes(15), Settings(backbone="conv4")
    rows = source.draw(np.random.default_rng(0), 1000)
    for variant in ("plain", "mate"):
        network, seen = network_for(replace(settings, variant=variant)), []
        network.net[0][0].register_forward_hook(lambda _, x, y, seen=seen: seen.append(len(y)))
        slow, fast = (partial(way, network, source) for way in (one_by_one, score))
        require_same(torch.tensor(fast(rows[:50])), torch.tensor(slow(rows[:50])), 2e-2)
        theirs = once(partial(slow, rows))
        before = sum(seen)
        ours = once(partial(fast, rows))
        row(variant, ms(theirs), ms(ours), f"{theirs / ours:.1f}×", f"{sum(seen) - before:,}")
