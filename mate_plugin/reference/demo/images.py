"""Synthetic images with three cues, of which each task uses one."""

import numpy as np
import torch
from torch import Tensor

from ..data import Batch

CUES = ("shape", "colour", "texture")
N_WAY, N_SHOT = 5, 5
SIZE = 16
_VALUES = 48  # of each cue; every third is kept for testing


class CueImages:
    """A coloured shape on a striped ground.

    A task picks one cue and five of its values as the classes. The other two cues vary at random
    from image to image. Training and test images share no shape, colour or texture.
    """

    def __init__(self, test: bool, n_query: int) -> None:
        self.n_query = n_query
        rng = np.random.default_rng(0)
        keep = (np.arange(_VALUES) % 3 == 0) == test
        cells = rng.permuted(np.tile(np.arange(25) < 14, (_VALUES, 1)), axis=1)
        shapes = cells.reshape(-1, 5, 5).repeat(2, 1).repeat(2, 2)
        self.shapes = torch.tensor(np.pad(shapes, ((0, 0), (3, 3), (3, 3)))[keep]).float()
        self.colours = torch.tensor(rng.uniform(0.15, 1, (_VALUES, 3))[keep]).float()
        angles, speeds = rng.uniform(0, np.pi, _VALUES), rng.uniform(0.8, 2.6, _VALUES)
        y, x = np.mgrid[:SIZE, :SIZE]
        waves = np.multiply.outer(speeds * np.cos(angles), x)
        waves += np.multiply.outer(speeds * np.sin(angles), y)
        self.waves = torch.tensor(waves[keep]).float()

    def pixels(self, rng: np.random.Generator, cues: np.ndarray) -> Tensor:
        """Images from 0 to 1, (tasks, images a class, classes, H, W, 3), for each task's cue."""
        shape = (len(cues), N_SHOT + self.n_query, N_WAY)
        values = rng.integers(len(self.shapes), size=(len(CUES), *shape))
        for task, cue in enumerate(cues):
            values[cue, task] = rng.choice(len(self.shapes), N_WAY, replace=False)
        shapes, colours, textures = torch.tensor(values)
        phase = torch.tensor(rng.uniform(0, 2 * np.pi, (*shape, 1, 1))).float()
        ground = 0.25 + 0.25 * (self.waves[textures] + phase).sin()
        tint = self.colours[colours] + 0.04 * torch.tensor(rng.normal(size=(*shape, 3))).float()
        image = ground[..., None].lerp(tint[..., None, None, :], self.shapes[shapes][..., None])
        noise = torch.tensor(rng.standard_normal(image.shape, dtype=np.float32))
        return (image + 0.05 * noise).clamp(0, 1)

    def batch(self, rng: np.random.Generator, count: int) -> Batch:
        pixels = self.pixels(rng, rng.integers(len(CUES), size=count))
        return Batch.of((4 * pixels - 1.5).movedim(-1, -3), N_SHOT)
