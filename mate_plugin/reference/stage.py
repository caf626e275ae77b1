"""Taking one stage from its latest checkpoint to its end: logging, validating and saving."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from . import checkpoints
from .episodes import Episodes
from .run_folder import RunFolder
from .scoring import interval, score
from .trainer import Trainer

_STEPS_BETWEEN_LOGS = 20
_VALIDATION_SEED = 1  # `evaluate` defaults to 0, and so to other episodes


@dataclass
class StageRunner:
    trainer: Trainer
    validation: Episodes
    folder: RunFolder
    save_every: float  # seconds
    board: Any = None  # a TensorBoard writer
    step: int = 0
    best: float = -1.0

    def resume(self, latest: dict[str, Any]) -> None:
        checkpoints.restore(self.trainer.learner, latest)
        self.trainer.load_state_dict(latest["trainer"])
        self.step, self.best = latest["step"], latest["best"]

    def run(self) -> None:
        from tqdm import tqdm

        stage, world = self.trainer.stage, self.trainer.world
        validate_at = {stage.steps * (i + 1) // stage.validations for i in range(stage.validations)}
        log_every = min(_STEPS_BETWEEN_LOGS, max(1, stage.steps // 50))
        if stage.steps == 0:  # a given or pretrained baseline is only scored
            self._checkpoint([], validate=True)
        quiet = True if world.rank else None
        recent, rows, saved = [], [], time.monotonic()
        with tqdm(desc=stage.name, total=stage.steps, initial=self.step, disable=quiet) as bar:
            while self.step < stage.steps:
                recent.append(self.trainer.step(self.step))
                self.step += 1
                bar.update()
                if self.step % log_every and self.step not in validate_at:
                    continue
                rows.append(self._row(recent))
                recent = []
                bar.set_postfix(loss=f"{rows[-1]['loss']:.3f}", refresh=False)
                due = any(world.gather(time.monotonic() - saved >= self.save_every))
                if due or self.step in validate_at:
                    self._checkpoint(rows, validate=self.step in validate_at)
                    rows, saved = [], time.monotonic()

    def _row(self, recent: list[torch.Tensor]) -> dict[str, Any]:
        means = self.trainer.world.gather(torch.stack(recent).mean(0).tolist())
        loss, accuracy = np.mean(means, 0).tolist()
        if not np.isfinite(loss):
            raise ValueError(
                f"Training diverged by step {self.step}. Start again with a lower --lr."
            )
        return self._place() | {
            "loss": loss,
            "accuracy": accuracy,
            "lr": self.trainer.rate(self.step - 1),
        }

    def _place(self) -> dict[str, Any]:
        return {"stage": self.trainer.stage.name, "step": self.step}

    def _checkpoint(self, rows: list[dict[str, Any]], validate: bool) -> None:
        world, improved = self.trainer.world, False
        if validate:
            world.share_buffers(self.trainer.learner)
            rng = np.random.default_rng(_VALIDATION_SEED)
            episodes = self.validation.draw(rng, self.trainer.stage.val_episodes)
            mine = episodes[world.rank :: world.size]
            part = score(self.trainer.learner, self.validation, mine) if len(mine) else np.zeros(0)
            accuracy = interval(np.concatenate(world.gather(part)))
            rows = [*rows, self._place() | {"val_accuracy": accuracy.mean}]
            improved, self.best = accuracy.mean > self.best, max(self.best, accuracy.mean)
            if world.rank == 0:
                from tqdm import tqdm

                tqdm.write(f"{self.trainer.stage.name} step {self.step}: validation {accuracy}")
        world.on_first(partial(self._write, rows, improved))

    def _write(self, rows: list[dict[str, Any]], improved: bool) -> None:
        """The latest checkpoint goes last: until it is whole, a resumed run redoes the rest."""
        name = self.trainer.stage.name
        weights = checkpoints.weights_of(self.trainer.learner) | {"step": self.step}
        if improved:
            checkpoints.save(self.folder.checkpoint(name, "best"), weights)
        state = {"trainer": self.trainer.state_dict(), "best": self.best}
        state["metrics_length"] = self.folder.log(rows)
        checkpoints.save(self.folder.checkpoint(name, "latest"), weights | state)
        for row in rows if self.board else ():
            for key in row.keys() - {"stage", "step"}:
                self.board.add_scalar(f"{name}/{key}", row[key], row["step"])
