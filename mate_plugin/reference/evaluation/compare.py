"""Scoring finished runs, alone or in pairs on the same episodes."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from ..data import DataError, Episodes, Split
from ..data.prints import ClassPrints
from ..network import plain_network, preprocess_for, wrap_for_final_stage
from ..scoring import interval, score, score_refined
from ..training import checkpoints, history
from ..training.folder import RunFolder
from ..training.splits import blaming, load_splits

_SUFFIXES = ("baseline", "final", "refined", "other-task")


@dataclass(frozen=True)
class Protocol:
    """Which episodes. The same protocol gives every model the same ones."""

    data: tuple[str, ...] | None = None  # None: what the run was trained on
    split: str = "test"
    way: int = 5
    shot: int = 5
    query: int = 15
    episodes: int = 1000
    seed: int = 0


def run_and_suffixes(name: str) -> tuple[str, list[str]]:
    suffixes = []
    while not Path(name).exists() and name.endswith(tuple(f":{s}" for s in _SUFFIXES)):
        name, suffix = name.rsplit(":", 1)
        suffixes.append(suffix)
    return name, suffixes


class TrainedRun:
    """The best checkpoint of `RUN`, with any of `:baseline`, `:refined` and `:other-task`."""

    def __init__(self, name: str, device: torch.device) -> None:
        path, suffixes = run_and_suffixes(name)
        self.name, self.folder, self.device = name, RunFolder(path), device
        self.settings, stages = self.folder.plan()
        self.stage = next((s for s in suffixes if s in ("baseline", "final")), stages[-1].name)
        self.other_task, self.refined = "other-task" in suffixes, "refined" in suffixes
        best = self.folder.checkpoint(self.stage, "best")
        if not best.exists():
            raise ValueError(
                f"{path} has no {best.name}: it has no {self.stage} stage, or has not yet "
                "validated in it. `mate-plugin train --resume` continues a run."
            )
        contents = checkpoints.load(best)
        self.network = plain_network(self.settings)
        if self.stage == "final":
            wrap_for_final_stage(self.network, self.settings)
        checkpoints.restore(self.network, contents)
        self.network.to(device).eval()
        self.step = contents["step"]
        del contents["embedding"]  # which is in the network now
        self._checkpoint = best, contents
        plan = next(stage for stage in stages if stage.name == self.stage)
        done = self.folder.steps_done(plan)
        if done is not None and done < plan.steps:
            self.name += f" (unfinished: {done} of {plan.steps} steps)"
        elif plan.steps and not self.step:
            self.name += f" (the {self.stage} stage gained nothing)"

    def _refuse_trained(self, splits: list[Split], protocol: Protocol) -> None:
        path, data = self.folder.path, protocol.data or self.settings.data
        trained = history.trained_on(*self._checkpoint, protocol.data)
        if trained is not None:
            who = f"{path} was trained on"
            history.refuse_trained(ClassPrints.of(splits), trained, protocol.split, who)
        elif {Path(one).resolve() for one in data} & {
            Path(p).resolve() for p in self.settings.data
        }:
            raise DataError(
                f"{history.UNKNOWN.format(path)} Restore the data, or copy classes that it was not "
                "trained on into test/ in another folder, and pass that as --data."
            )
        else:
            print(history.UNKNOWN.format(path), file=sys.stderr)

    def episodes(self, protocol: Protocol) -> tuple[Episodes, torch.Tensor]:
        splits = load_splits(self.settings, protocol.split, protocol.data)
        if protocol.split != "train":
            self._refuse_trained(splits, protocol)
        preprocess = preprocess_for(self.settings, splits[0].images.shape[1])
        shape = (protocol.way, protocol.shot, protocol.query)
        with blaming(protocol.split, "--way, --shot and --query"):
            source = Episodes(splits, *shape, preprocess, self.device)
        if self.other_task and len(source.classes) == protocol.way:
            raise ValueError(
                f"The {protocol.split} split has only {protocol.way} classes, so another task "
                "would hold the same ones. Lower --way."
            )
        return source, source.draw(np.random.default_rng(protocol.seed), protocol.episodes)

    def score(self, protocol: Protocol, source: Episodes, rows: torch.Tensor) -> np.ndarray:
        """Each episode's accuracy. The summary goes into the run's results.json."""
        from tqdm import tqdm

        with tqdm(
            desc=self.name, total=len(rows), unit="episode", disable=None, leave=False
        ) as bar:
            scoring = score_refined if self.refined else score
            accuracies = scoring(self.network, source, rows, self.other_task, bar.update)
        key = asdict(protocol) | {"data": list(protocol.data or self.settings.data)}
        key |= {"refined": self.refined}
        mean, half_width = interval(accuracies)
        result = {"checkpoint_step": self.step, "accuracy": mean, "interval_95": half_width}
        try:
            self.folder.add_result(
                {"stage": self.stage, "other_task": self.other_task, **key}, result
            )
        except (OSError, ValueError, KeyError) as error:
            print(f"The result was not saved in {self.folder.path}: {error}", file=sys.stderr)
        return accuracies


def compare(models: Sequence[TrainedRun], protocol: Protocol) -> str:
    """A table of accuracies, and of each model's paired difference from the first."""
    if len({model.settings.data for model in models}) > 1 and not protocol.data:
        raise ValueError("The runs were trained on different data. Say which to use with --data.")
    drawn = [model.episodes(protocol) for model in models]
    if not all(torch.equal(rows, drawn[0][1]) for _, rows in drawn):
        raise ValueError("At the runs' different image sizes, the data give different episodes.")
    scores = [
        model.score(protocol, *episodes) for model, episodes in zip(models, drawn, strict=True)
    ]
    title = (
        f"{protocol.way}-way {protocol.shot}-shot, {protocol.episodes} {protocol.split} episodes, "
        "% ± 95% interval"
    )
    if protocol.split == "train":
        title += ". Training classes: this is not a few-shot score."
    return "\n".join([title, *paired_table([model.name for model in models], scores)])


def paired_table(names: Sequence[str], scores: Sequence[np.ndarray]) -> list[str]:
    width = max(map(len, names))
    lines = [f"  {name:<{width}}  {interval(s)}" for name, s in zip(names, scores, strict=True)]
    for row, accuracies in enumerate(scores[1:], 1):
        lines[row] += f"   {interval(accuracies - scores[0]):+} against {names[0]}"
    return lines
