"""A whole run: its settings, its data and its stages."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import checkpoints
from .data import DataError, Split, load_split
from .episodes import Episodes
from .learner import Learner, plain_learner, wrap_for_final_stage
from .run_folder import RunFolder
from .settings import Settings, Stage
from .stage import StageRunner
from .trainer import Draw, Trainer
from .world import World, join_world


def load_splits(paths: Sequence[str], split: str, image_size: int | None) -> list[Split]:
    """One split of each data set, all at the given size or else at that of the first."""
    splits = []
    for path in paths:
        splits.append(load_split(path, split, image_size=image_size))
        image_size = splits[0].images.shape[1]
    return splits


@contextmanager
def blaming(split: str, options: str) -> Iterator[None]:
    """Name the options behind episodes that a split is too small for."""
    try:
        yield
    except DataError as error:
        raise DataError(f"In the {split} split: {error} The options are {options}.") from None


def train(
    out: str | Path,
    options: dict[str, Any],
    *,
    resume: bool = False,
    device: str | None = None,
    save_every: float = 60.0,
    tensorboard: bool = False,
) -> None:
    """Run or resume the stages that `options`, which are fields of `Settings`, ask for."""
    folder = RunFolder(out)
    with join_world(device) as world, ExitStack() as stack:
        world.on_first(lambda: stack.enter_context(folder.claimed(resume)))
        settings, stages = world.on_first(partial(_plan, folder, options, world.device))
        for stage in stages:
            if stage.steps and stage.batch % (world.size * settings.accumulate):
                raise ValueError(
                    f"The {stage.name} stage's batch of {stage.batch} does not divide among "
                    f"{world.size} processes × --accumulate {settings.accumulate}."
                )
        train_splits = load_splits(settings.data, "train", settings.image_size)
        settings = settings.resolved(train_splits[0].images.shape[1])
        val_splits = load_splits(settings.data, "val", settings.image_size)
        board, checksum = None, _checksum([*train_splits, *val_splits])
        if tensorboard and world.rank == 0:
            import tensorboard as _  # noqa: F401 (so that its absence is reported by name)
            from torch.utils.tensorboard import SummaryWriter

        metrics_length = 0
        for stage in stages:
            latest = world.on_first(partial(_latest, folder, stage))
            metrics_length = latest["metrics_length"] if latest else metrics_length
            if latest and latest["step"] == stage.steps:
                continue
            torch.manual_seed(settings.seed)
            learner, preprocess = plain_learner(
                settings, download=stage is stages[0] and not latest
            )
            source = partial(
                Episodes, n_way=settings.way, preprocess=preprocess, device=world.device
            )
            with blaming("train", "--way, --shot and --query"):
                episodes = source(train_splits, n_shot=settings.shot or 5, n_query=settings.query)
            with blaming("val", "--way, --val-shot and --val-query"):
                validation = source(
                    val_splits, n_shot=settings.val_shot, n_query=settings.val_query
                )
            if not latest:
                _inherit(learner, settings, stage, folder, world)
            draw = _prepare(learner.to(world.device), settings, stage, episodes, fresh=not latest)

            # Only now that the data and the weights have loaded is the folder written to.
            world.on_first(partial(folder.write_plan, settings, stages, checksum))
            world.on_first(partial(folder.rewind_metrics, metrics_length))
            if tensorboard and world.rank == 0 and board is None:
                board = stack.enter_context(SummaryWriter(folder.path / "tensorboard"))
            trainer = Trainer(
                learner, stage, draw, settings.seed, world, settings.accumulate, settings.precision
            )
            runner = StageRunner(trainer, validation, folder, save_every, board)
            if latest:
                runner.resume(latest)
            runner.run()
            metrics_length = world.on_first(partial(folder.log, []))


def _plan(
    folder: RunFolder, options: dict[str, Any], device: torch.device
) -> tuple[Settings, list[Stage]]:
    options = dict(options)
    if "data" in options:
        options["data"] = tuple(_absolute(path) for path in options["data"])
    if options.get("init"):
        options["init"] = _absolute(options["init"])
    if not folder.exists():
        settings = Settings.for_device(device, **options)
        return settings, settings.stages()
    stored, stages = folder.plan()
    settings = replace(stored, **options)
    # A run may move to another machine; any other change makes another run.
    free = ("data", "accumulate", "precision")
    if changed := [
        k for k, v in asdict(stored).items() if k not in free and getattr(settings, k) != v
    ]:
        was = ", ".join(f"--{key.replace('_', '-')} {getattr(stored, key)}" for key in changed)
        raise ValueError(f"{folder.path} was started with {was}. Resume with that, or a new --out.")
    return settings, stages


def _checksum(splits: list[Split]) -> int:
    checksum = 0
    for split in splits:
        checksum = zlib.crc32(split.images.data, zlib.crc32(split.labels.data, checksum))
    return checksum


def _absolute(path: str) -> str:
    return str(Path(path).resolve()) if Path(path).exists() else str(path)


def _latest(folder: RunFolder, stage: Stage) -> dict[str, Any] | None:
    path = folder.checkpoint(stage.name, "latest")
    return checkpoints.load(path) if path.exists() else None


def _inherit(
    learner: Learner, settings: Settings, stage: Stage, folder: RunFolder, world: World
) -> None:
    """Load the weights that the stage starts from, if any."""
    if stage.name == "final" and settings.final.from_baseline:
        source = folder.checkpoint("baseline", "best")
    elif stage.name == "baseline" and settings.init:
        source = Path(settings.init)
        source = RunFolder(source).checkpoint("baseline", "best") if source.is_dir() else source
    else:
        return
    checkpoints.load_baseline(learner, world.on_first(partial(checkpoints.load, source)), source)


def _prepare(
    learner: Learner, settings: Settings, stage: Stage, episodes: Episodes, fresh: bool
) -> Draw:
    """Give the learner what the stage trains, and return the stage's source of batches."""
    if stage.whole_classes:
        learner.add_classifier(episodes.preprocess(episodes.images[:2]), len(episodes.classes))
        return episodes.whole_classes
    if fresh and settings.recipe == "fast" and settings.final.from_baseline:
        learner.calibrate(episodes.batch(np.random.default_rng(settings.seed), stage.batch, True))
    if stage.name == "final":
        wrap_for_final_stage(learner, settings)
    return partial(episodes.batch, augment=True)
