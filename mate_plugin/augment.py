"""The views of the support set that `refine` learns from. None moves a global random state."""

import random
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn import functional as F

Augment = Callable[[Tensor], Tensor] | Literal["auto"] | None
View = Callable[[Tensor, Generator], Tensor]

_SHIFT, _ZOOM, _TURN = 0.12, 0.1, 0.1  # at most: a share of the side, a logarithm, and radians
_SMALLER = 0.72


def are_images(batch: Tensor) -> bool:
    """(n, C, H, W), with up to four channels."""
    is_shaped = batch.ndim == 4 and batch.shape[1] <= 4 and min(batch.shape[2:]) >= 8
    return is_shaped and batch.is_floating_point()


def view_for(augment: Augment, batch: Tensor) -> View | None:
    if callable(augment):
        return lambda images, generator: _one_by_one(augment, images, generator)
    if augment not in ("auto", None):
        raise ValueError(f'augment must be "auto", None or a function, got {augment!r}.')
    return jiggle if augment and are_images(batch) else None


def smaller(images: Tensor) -> Tensor:
    """About half the pixels, with sides that patches and strides of up to 32 divide."""
    sides = [32 * round(_SMALLER * side / 32) for side in images.shape[2:]]
    return F.interpolate(images.float(), sides, mode="bilinear", antialias=True).to(images.dtype)


def jiggle(images: Tensor, generator: Generator) -> Tensor:
    """Each image shifted, zoomed and turned a little. A mirror image could be of another class."""
    zoom, turn, *shift = 2 * torch.rand(4, len(images), generator=generator) - 1
    cos, sin = ((_ZOOM * zoom).exp() * wave(_TURN * turn) for wave in (torch.cos, torch.sin))
    across, down = (2 * _SHIFT * part for part in shift)
    maps = torch.stack([cos, -sin, across, sin, cos, down], 1).view(-1, 2, 3)
    maps = maps.to(images.device, non_blocking=True)
    grid = F.affine_grid(maps, list(images.shape), align_corners=False)
    views = F.grid_sample(images.float(), grid, padding_mode="reflection", align_corners=False)
    return torch.empty_like(images).copy_(views)


def _one_by_one(augment: Callable, images: Tensor, generator: Generator) -> Tensor:
    """So that each image gets its own draw, from generators that are seeded and then put back."""
    seed = int(torch.randint(2**31, (), generator=generator))
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            for seeding in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seeding(seed)
            if images.is_cuda:
                torch.cuda.default_generators[images.device.index].manual_seed(seed)
            views = [augment(image.clone()) for image in images.split(1)]
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    if not all(isinstance(v, Tensor) and v.ndim == images.ndim and len(v) == 1 for v in views):
        raise ValueError(
            f"augment gets a batch of one image, {tuple(images[:1].shape)}, and must return one."
        )
    return torch.cat(views)
