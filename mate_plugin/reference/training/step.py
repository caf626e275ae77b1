"""The one training step, for every head, recipe and variant."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ... import MATEModel
from ..network import BackboneWithHead
from ..settings import StagePlan
from .precision import mixed_precision
from .world import World

Draw = Callable[[np.random.Generator, int], Sequence[Tensor]]

_WEIGHT_DECAY = 5e-4
_PAPER_DROP = 0.06  # 0.1 to 0.006, after 20 of 30 epochs


class TrainingStep:
    """Trains `network` on what `draw(rng, count)` gives.

    All of a step's randomness comes from the seed and the step's number, so a resumed run needs
    no generator state, and two variants with one seed see the same episodes.
    """

    def __init__(
        self,
        network: BackboneWithHead,
        stage: StagePlan,
        draw: Draw,
        seed: int = 0,
        world: World = World(),  # noqa: B008 (immutable)
        accumulate: int = 1,
        precision: str = "float32",
    ) -> None:
        self.network, self.stage, self.draw, self.seed = network, stage, draw, seed
        self.world, self.accumulate = world, accumulate
        self.dtype = getattr(torch, precision)
        parameters = _groups(network, stage)
        self.optimizer: torch.optim.Optimizer
        if stage.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(
                parameters, stage.rate, momentum=0.9, nesterov=True, weight_decay=_WEIGHT_DECAY
            )
        else:
            self.optimizer = torch.optim.AdamW(parameters, stage.rate)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=precision == "float16")
        self.model: nn.Module = network
        if world.size > 1:
            first_norms_rest = network.variant.blind or not network.variant.first_pass_learns
            unused = stage.whole_classes or first_norms_rest  # whole classes need no head
            self.model = DistributedDataParallel(network, find_unused_parameters=unused)

    def rate(self, step: int) -> float:
        progress = step / self.stage.steps
        if self.stage.schedule == "paper":
            return self.stage.rate * (_PAPER_DROP if progress >= 2 / 3 else 1)
        return self.stage.rate * (1 + math.cos(math.pi * progress)) / 2

    def step(self, step: int) -> Tensor:
        """One update. Returns this process's loss and accuracy, without waiting for the device."""
        self.model.train()
        factors = (1, (self.stage.adapter_rate or 0) / self.stage.rate)
        for group, factor in zip(self.optimizer.param_groups, factors, strict=False):
            group["lr"] = factor * self.rate(step)
        self.optimizer.zero_grad()
        totals = torch.zeros(2, device=self.world.device)
        for part in range(self.accumulate):
            shard = self.world.rank * self.accumulate + part
            rng = np.random.default_rng([self.seed, self.stage.name == "final", step, shard])
            torch.manual_seed(int(rng.integers(2**63)))
            batch = self.draw(rng, self.stage.batch // (self.world.size * self.accumulate))
            waiting = self.world.size > 1 and part + 1 < self.accumulate
            with self.model.no_sync() if waiting else nullcontext():  # type: ignore[operator]
                with mixed_precision(self.world.device, self.dtype):
                    loss, accuracy = self.model(*batch)
                self.scaler.scale(loss / self.accumulate).backward()
            totals += torch.stack([loss.detach(), 100 * accuracy])
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return totals / self.accumulate

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "buffers": dict(self.network.named_buffers()),  # with DropBlock's counters
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # only float16 has one
            self.scaler.load_state_dict(state["scaler"])
        for name, buffer in self.network.named_buffers():
            if name in state["buffers"]:  # format 1 names others, which load with the weights
                buffer.copy_(state["buffers"][name])


def _groups(network: BackboneWithHead, stage: StagePlan) -> list[dict[str, Any]]:
    """The parameters that learn. The adapter's come second, if it has its own rate."""
    net, learning = network.net, [p for p in network.parameters() if p.requires_grad]
    if stage.adapter_rate is None or not isinstance(net, MATEModel):
        return [{"params": learning}]
    added = set(net.mate.parameters())
    return [{"params": [p for p in learning if (p in added) == own]} for own in (False, True)]
