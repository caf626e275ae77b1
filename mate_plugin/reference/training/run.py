"""A whole run. Everything that can fail at the start does so before the folder is written to."""

import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import zoo
from ..data import DataError, Episodes
from ..data.load import DEFAULT_SIZE, own_size, would_join
from ..data.prints import ClassPrints
from ..memory import within_free_memory
from ..network import BackboneWithHead, plain_network, preprocess_for, wrap_for_final_stage
from ..scoring import score
from ..settings import RESNET12_OPTIONS, Settings, StagePlan
from . import checkpoints, history
from .folder import RunFolder
from .splits import blaming, checksum, load_splits
from .stage import StageLoop
from .step import Draw, TrainingStep
from .teacher import Teacher
from .world import World, join_world


def train_run(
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
        found = world.on_first(partial(folder.inspect, resume))
        settings, stages = world.on_first(partial(_plan, folder, options, resume, world.device))
        if tensorboard:
            import tensorboard as _  # noqa: F401 (so that its absence is reported by name)
            from torch.utils.tensorboard import SummaryWriter
        with within_free_memory(world.device):
            run = _Run(folder, settings, world, is_new=not resume or not found)
            left = world.on_first(partial(folder.stages_left, stages))
            for stage in left:
                run.rehearse(stage)
        loop = run.start(left[0]) if left else None

        world.on_first(lambda: stack.enter_context(folder.claimed(found)))
        world.on_first(partial(folder.write_plan, settings, stages, run.checksum))
        board = None
        if tensorboard and world.rank == 0:
            board = stack.enter_context(SummaryWriter(folder.path / "tensorboard"))
        for stage in left:
            loop = loop or run.start(stage)
            loop.run(save_every, board)
            loop = None  # frees this stage's network before the next is built


def _plan(
    folder: RunFolder, options: dict[str, Any], resume: bool, device: torch.device
) -> tuple[Settings, list[StagePlan]]:
    options = options | _backbone_options(options)
    if "data" in options:
        options["data"] = tuple(_absolute(path) for path in options["data"])
    options |= {key: _absolute(options[key]) for key in ("init", "teacher") if options.get(key)}
    if not (resume and folder.is_run()):
        settings = Settings.for_device(device, **options)
        theirs = _settings_of_the_start(settings)
        settings = replace(settings, blueprint=_blueprint(settings, theirs))
        if settings.centred is None:
            inherits = theirs and theirs.centred and settings.stages()[0].whole_classes
            settings = replace(settings, centred=bool(inherits))
        if any(would_join(path, folder.path) for path in settings.data):
            raise ValueError(f"{folder.path} would be read as data. Put --out outside the data.")
        settings = settings.resolved(settings.image_size or _default_size(settings))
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


def _backbone_options(options: dict[str, Any]) -> dict[str, Any]:
    """What else a `--backbone` implies, if it is a run, a folder or a name on the hub."""
    name = options.get("backbone", zoo.OURS[0]).removesuffix(":baseline")
    if name not in zoo.OURS and RunFolder(name).is_run():
        if options.get("init"):
            raise ValueError(f"--backbone {name} is a run to start from, so leave --init out.")
        theirs = RunFolder(name).plan()[0]
        own = {"backbone": theirs.backbone, "blueprint": theirs.blueprint, "pretrained": False}
        return own | {"init": name, "image_size": options.get("image_size", theirs.size)}
    if zoo.is_a_repository(name):
        return {"backbone": _absolute(name), "pretrained": True}
    if "." in name and not (options.get("pretrained") or options.get("init")):
        print(f"{name} starts from random weights. For timm's, pass --pretrained.", file=sys.stderr)
    return {}


def _settings_of_the_start(settings: Settings) -> Settings | None:
    """Those of the run whose weights `--init` names, if they are from a run."""
    source = settings.init and RunFolder(history.starting_checkpoint(settings.init).parent)
    return source.plan()[0] if source and source.is_run() else None


def _blueprint(settings: Settings, theirs: Settings | None) -> dict[str, Any] | None:
    """For a new run, where the backbone's name does not say enough. Given weights keep theirs."""
    if zoo.is_a_repository(settings.backbone):
        return settings.blueprint or asdict(zoo.describe(settings.backbone))
    if settings.backbone != "resnet12":
        return None
    inherited = theirs.blueprint["config"] if theirs and theirs.blueprint else {}
    config: dict[str, Any] = {"name": "resnet12"}
    for option in RESNET12_OPTIONS:
        chosen = getattr(settings, option)
        config[option] = inherited.get(option, False) if chosen is None else chosen
    return asdict(zoo.Blueprint("ours", config))


def _default_size(settings: Settings) -> int:
    if settings.pretrained:
        return settings.described().size or DEFAULT_SIZE
    if settings.backbone not in zoo.OURS and settings.init and RunFolder(settings.init).is_run():
        return RunFolder(settings.init).plan()[0].size
    return own_size(settings.data[0]) or DEFAULT_SIZE


def _absolute(path: str) -> str:
    return str(Path(path).resolve()) if Path(path).exists() else str(path)


class _Run:
    """The data, loaded once, and the stages that are built on it."""

    def __init__(self, folder: RunFolder, settings: Settings, world: World, is_new: bool) -> None:
        self.folder, self.settings, self.world = folder, settings, world
        train, val = (load_splits(settings, split) for split in ("train", "val"))
        self.checksum, self.prints = checksum([*train, *val]), ClassPrints.of(train)
        self.held_out = {"val": ClassPrints.of(val)} if is_new else {}
        if is_new:
            with suppress(DataError):  # training needs no test split, and scoring checks it again
                self.held_out["test"] = ClassPrints.of(load_splits(settings, "test"))
        else:
            world.on_first(partial(folder.require_data, self.checksum))
        self._refuse_leaks(self.prints, "are in the training classes too")
        preprocess = preprocess_for(settings, train[0].images.shape[1])
        source = partial(Episodes, n_way=settings.way, preprocess=preprocess, device=world.device)
        with blaming("train", "--way, --shot and --query"):
            self.episodes = source(train, n_shot=settings.shot or 5, n_query=settings.query)
        with blaming("val", "--way, --val-shot and --val-query"):
            self.validation = source(val, n_shot=settings.val_shot, n_query=settings.val_query)

    @cached_property
    def teacher(self) -> Teacher | None:
        if not self.settings.teacher:
            return None
        return Teacher(self.settings, self.checksum, self.world)

    def rehearse(self, stage: StagePlan) -> None:
        """A validation episode and a part of a step, on weights that are thrown away."""
        parts = self.world.size * self.settings.accumulate
        if stage.steps and stage.batch % parts:
            raise ValueError(
                f"The {stage.name} stage's batch of {stage.batch} does not divide among "
                f"{self.world.size} processes × --accumulate {self.settings.accumulate}."
            )
        network = plain_network(self.settings).to(self.world.device)
        draw = self._equip(network, stage)
        rows = self.validation.draw(np.random.default_rng(0), 1)
        score(network, self.validation, rows, most_images=self._most_images(stage))
        if stage.steps:
            one_part, alone = replace(stage, batch=self._part(stage)), World(self.world.device)
            TrainingStep(network, one_part, draw, 0, alone, 1, self.settings.precision).step(0)

    def start(self, stage: StagePlan) -> StageLoop:
        """The stage at its latest checkpoint, or else at its beginning. Nothing is written."""
        settings, world = self.settings, self.world
        latest = world.on_first(partial(self.folder.latest, stage.name))
        source = self.folder.checkpoint(stage.name, "latest") if latest else self._source(stage)
        contents = latest or (source and world.on_first(partial(checkpoints.load, source)))
        trained_on = self._inherited(source, contents) if source and contents else ClassPrints()
        if stage.whole_classes and self.teacher:
            trained_on |= self._inherited(self.teacher.source, self.teacher.contents)
        download = settings.pretrained and not source
        torch.manual_seed(settings.seed)
        network = plain_network(settings, download).to(world.device)
        if source and contents and not latest:
            checkpoints.load_baseline(network, contents, source)
            if stage.name == "final":
                checkpoints.restore_centre(network, contents)
        fits_scale = settings.recipe == "fast" and settings.final.from_baseline
        if fits_scale and not latest and not stage.whole_classes:
            rng, count = np.random.default_rng(settings.seed), self._part(stage)
            network.calibrate(
                self.episodes.batch(rng, count, True) for _ in range(stage.batch // count)
            )
        draw = self._equip(network, stage)
        loop = StageLoop(
            TrainingStep(
                network, stage, draw, settings.seed, world, settings.accumulate, settings.precision
            ),
            self.validation,
            self._most_images(stage),
            self.folder,
            trained_on | self.prints if stage.steps else trained_on,
            starts_trained=bool(source or download),
            centre_on=self.episodes if settings.centred and stage.name == "baseline" else None,
        )
        return loop.resumed(latest) if latest else loop

    def _source(self, stage: StagePlan) -> Path | None:
        """The checkpoint that the stage starts from."""
        if stage.name == "final":
            from_baseline = self.settings.final.from_baseline
            return self.folder.checkpoint("baseline", "best") if from_baseline else None
        return history.starting_checkpoint(self.settings.init) if self.settings.init else None

    def _inherited(self, source: Path, contents: dict[str, Any]) -> ClassPrints:
        find = partial(history.trained_on, source, contents, self.settings.data)
        prints = self.world.on_first(find)
        if prints is None:
            print(history.UNKNOWN.format(source), file=sys.stderr)
            return ClassPrints()
        self._refuse_leaks(prints, f"{source} was trained on")
        return prints

    def _refuse_leaks(self, trained: ClassPrints, who: str) -> None:
        for split, prints in self.held_out.items():
            history.refuse_trained(prints, trained, split, who)

    def _equip(self, network: BackboneWithHead, stage: StagePlan) -> Draw:
        """Give the network what the stage trains, and return the stage's source of batches."""
        episodes = self.episodes
        if stage.whole_classes:
            n_classes = len(episodes.classes) * (4 if stage.rotations else 1)
            network.add_classifier(episodes.preprocess(episodes.images[:2]), n_classes)
            draw = partial(episodes.whole_classes, rotations=stage.rotations)
            return partial(self.teacher.beside, draw) if self.teacher else draw
        if stage.name == "final":
            wrap_for_final_stage(network, self.settings)
        return partial(episodes.batch, augment=True)

    def _part(self, stage: StagePlan) -> int:
        return max(1, stage.batch // (self.world.size * self.settings.accumulate))

    def _most_images(self, stage: StagePlan) -> int:
        """In one call of the backbone while training, which validation keeps to as well."""
        episodes = self.episodes
        each = 1 if stage.whole_classes else episodes.n_way * max(episodes.n_shot, episodes.n_query)
        return self._part(stage) * each
