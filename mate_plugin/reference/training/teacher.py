"""Self-distillation (Tian et al., ECCV 2020): a new baseline imitates a finished one."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..network import plain_network
from ..settings import Settings
from . import checkpoints
from .folder import RunFolder
from .precision import mixed_precision
from .step import Draw
from .world import World


class Teacher:
    """The classifier of the run `settings.teacher`, whose data must have this `checksum`."""

    def __init__(self, settings: Settings, checksum: int, world: World) -> None:
        folder = RunFolder(str(settings.teacher))
        theirs = world.on_first(partial(_checked_settings, folder, settings, checksum))
        self.source = folder.checkpoint("baseline", "best")
        self.contents = world.on_first(partial(checkpoints.load, self.source))
        self.device, self.dtype = world.device, getattr(torch, settings.precision)
        self.network = plain_network(theirs).to(self.device)
        example = torch.zeros(2, 3, theirs.size, theirs.size, device=self.device)
        self.network.add_classifier(example, len(self.contents["classifier"]["bias"]))
        checkpoints.restore(self.network, self.contents)
        self.network.eval()

    @torch.no_grad()
    def beside(self, draw: Draw, rng: np.random.Generator, count: int) -> tuple[Tensor, ...]:
        """What `draw` gives, with the teacher's logits between the images and their labels."""
        images, labels = draw(rng, count)
        with mixed_precision(self.device, self.dtype):
            return images, self.network.classify(images), labels


def _checked_settings(folder: RunFolder, student: Settings, checksum: int) -> Settings:
    theirs, (stage, *_) = folder.plan()
    if not stage.trains_a_classifier:
        raise ValueError(f"--teacher {folder.path} did not train a baseline with the fast recipe.")
    for option, is_same in (
        ("--backbone", theirs.backbone == student.backbone),
        ("--rotations", stage.rotations == student.rotations),
        ("--image-size", theirs.size == student.size),
        ("--data", folder.data_checksum() == checksum),
    ):
        if not is_same:
            raise ValueError(f"--teacher {folder.path} differs from this run in {option}.")
    if folder.stages_left([stage]):
        raise ValueError(f"--teacher {folder.path} has not finished its baseline. Resume it.")
    return theirs
