"""Taking one stage from its latest checkpoint to its end: logging, validating and saving."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from ..data import Episodes
from ..data.prints import ClassPrints
from ..network import BackboneWithHead
from ..scoring import interval, score, set_centre
from . import checkpoints
from .folder import RunFolder
from .step import TrainingStep

_STEPS_BETWEEN_LOGS = 20
_VALIDATION_SEED = 1  # `evaluate` defaults to 0, and so to other episodes

Row = dict[str, Any]


@dataclass
class StageLoop:
    training: TrainingStep
    validation: Episodes
    most_images: int  # in one call of the backbone
    folder: RunFolder
    trained_on: ClassPrints
    starts_trained: bool  # then its starting point is a candidate for the best checkpoint
    centre_on: Episodes | None = None  # whose mean is measured again for each validation
    step: int = 0
    best: float = -1.0
    best_step: int | None = None

    def resumed(self, latest: dict[str, Any]) -> Self:
        checkpoints.restore(self.training.network, latest)
        self.training.load_state_dict(latest["trainer"])
        self.step, self.best = latest["step"], latest["best"]
        self.best_step = latest.get("best_step")  # format 1 has none
        return self

    def run(self, save_every: float, board: Any = None) -> None:
        """`save_every` is in seconds, and `board` is a TensorBoard writer."""
        from tqdm import tqdm

        stage, world, network = self.training.stage, self.training.world, self.training.network
        validate_at = {stage.steps * (i + 1) // stage.validations for i in range(stage.validations)}
        log_every = min(_STEPS_BETWEEN_LOGS, max(1, stage.steps // 50))
        world.on_first(partial(self.folder.rewind_metrics, stage.name, self.step))
        if self.step == 0 and self.starts_trained:
            start = network.unadapted()
            world.on_first(partial(self._write, start, [self._validate(start)], board))
            del start
        elif self.step == self.best_step:  # a kill may have come between the two checkpoints
            world.on_first(partial(self._write, network, [], board))
        quiet = True if world.rank else None
        recent, rows, saved = [], [], time.monotonic()
        with tqdm(desc=stage.name, total=stage.steps, initial=self.step, disable=quiet) as bar:
            while self.step < stage.steps:
                recent.append(self.training.step(self.step))
                self.step += 1
                bar.update()
                if self.step % log_every and self.step not in validate_at:
                    continue
                rows.append(self._row(recent))
                recent = []
                bar.set_postfix(loss=f"{rows[-1]['loss']:.3f}", refresh=False)
                due = any(world.gather(time.monotonic() - saved >= save_every))
                if self.step in validate_at:
                    rows.append(self._validate(network))
                if due or self.step in validate_at:
                    world.on_first(partial(self._write, network, rows, board))
                    rows, saved = [], time.monotonic()
        if stage.steps and self.best_step == 0:
            self._say(
                f"The {stage.name} stage gained nothing on validation, so its best checkpoint is "
                "its starting point. A lower --lr may help."
            )

    def _row(self, recent: list[torch.Tensor]) -> Row:
        means = self.training.world.gather(torch.stack(recent).mean(0).tolist())
        loss, accuracy = np.mean(means, 0).tolist()
        if not np.isfinite(loss):
            raise ValueError(
                f"Training diverged by step {self.step}. Start again with a lower --lr."
            )
        rate = self.training.rate(self.step - 1)
        return self._place() | {"loss": loss, "accuracy": accuracy, "lr": rate}

    def _place(self) -> Row:
        return {"stage": self.training.stage.name, "step": self.step}

    def _validate(self, network: BackboneWithHead) -> Row:
        stage, world = self.training.stage, self.training.world
        world.share_buffers(network)
        if self.centre_on:
            set_centre(network, self.centre_on, self.most_images)
        episodes = self.validation.draw(np.random.default_rng(_VALIDATION_SEED), stage.val_episodes)
        mine, part = episodes[world.rank :: world.size], np.zeros(0)
        if len(mine):
            part = score(network, self.validation, mine, most_images=self.most_images)
        accuracy = interval(np.concatenate(world.gather(part)))
        if accuracy.mean > self.best:
            self.best, self.best_step = accuracy.mean, self.step
        self._say(f"{stage.name} step {self.step}: validation {accuracy}")
        return self._place() | {"val_accuracy": accuracy.mean}

    def _say(self, words: str) -> None:
        from tqdm import tqdm

        if self.training.world.rank == 0:
            tqdm.write(words)

    def _write(self, network: BackboneWithHead, rows: list[Row], board: Any) -> None:
        """The best checkpoint goes last, so that one without a latest means a deleted file."""
        name = self.training.stage.name
        weights = checkpoints.weights_of(network)
        weights |= {"step": self.step, "trained_on": self.trained_on.stored()}
        self.folder.log(rows)
        if self.step:
            state = {"trainer": self.training.state_dict(), "best": self.best}
            state["best_step"] = self.best_step
            checkpoints.save(self.folder.checkpoint(name, "latest"), weights | state)
        if self.step == self.best_step:
            checkpoints.save(self.folder.checkpoint(name, "best"), weights)
        for row in rows if board else ():
            for key in row.keys() - {"stage", "step"}:
                board.add_scalar(f"{name}/{key}", row[key], row["step"])
