"""MetaOptNet's preprocessing, on whole batches of uint8 images on their device."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from .pixels import Levels, read_rgb

_JITTER = 0.4
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocess:
    """From uint8 (…, H, W, 3) to normalised float (…, 3, H, W).

    Attributes:
        mean: Of each colour, from 0 to 255.
        std: Likewise.
        padding: Of the random crop.
        size: The side to which smaller images are enlarged, last of all.
        margin: The pixels that are cut from each edge, first of all.
        levels: The values that become black and white, in files of more than 8 bits.

    Examples:
        >>> Preprocess.for_size(32)(torch.zeros(4, 32, 32, 3, dtype=torch.uint8)).shape
        torch.Size([4, 3, 32, 32])
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    padding: int
    size: int | None = None
    margin: int = 0
    levels: tuple[float, float] | None = None

    @classmethod
    def for_size(cls, image_size: int) -> "Preprocess":
        """CIFAR-FS's constants up to 32 px, and miniImageNet's above."""
        if image_size <= 32:
            return cls((129.377, 124.106, 112.478), (68.209, 65.431, 70.459), 4)
        return cls((120.396, 115.594, 104.540), (70.682, 68.276, 72.545), 8)

    @property
    def side(self) -> int | None:
        """Of the square images that it expects."""
        return self.size and self.size + 2 * self.margin

    def read(self, files: Iterable[str | PathLike[str]]) -> Tensor:
        """Image files as one preprocessed batch: the centre square of each, upright, at `size`.

        Without `levels`, values of more than 8 bits are scaled by one range for all `files`.

        Raises:
            DataError: A file cannot be read.
        """
        paths = [Path(file) for file in files]
        if not paths or not self.size:
            raise ValueError("Reading needs at least one file, and a Preprocess with a size.")
        shared = cache(lambda: self.levels_for(paths))
        images = torch.empty(len(paths), self.size, self.size, 3).movedim(-1, 1)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for row, pixels in enumerate(pool.map(lambda p: read_rgb(p, self.side, shared), paths)):
                images[row] = self(torch.tensor(pixels)[None])[0]
        return images

    def levels_for(self, files: list[Path]) -> Levels:
        return Levels(*self.levels) if self.levels else Levels.of(files)

    def __call__(self, images: Tensor, augment: bool = False) -> Tensor:
        """With `augment`, each image gets its own crop, flip and colour jitter."""
        inner = slice(self.margin, -self.margin or None)
        flat = images.flatten(0, -4)[:, inner, inner]
        pixels = _jitter(_crop_and_flip(flat, self.padding).float()) if augment else flat.float()
        width = pixels.shape[2]  # whole rows at a time, which vectorises
        mean, std = _constant([self.mean * width, self.std * width], pixels)
        pixels = ((pixels.flatten(2) - mean) / std).view(flat.shape).movedim(-1, 1)
        if self.size and self.size > width:
            pixels = F.interpolate(pixels, self.size, mode="bicubic")
        return pixels.unflatten(0, images.shape[:-3])


def _constant(values: object, like: Tensor) -> Tensor:
    return torch.tensor(values).to(like.device, non_blocking=True)


def _crop_and_flip(images: Tensor, padding: int) -> Tensor:
    count, height, width, _ = images.shape
    device = images.device
    top, left = torch.randint(2 * padding + 1, (2, count), device=device)
    padded = F.pad(images, (0, 0, *[padding] * 4))
    crops = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    cropped = crops[torch.arange(count, device=device), top, left]
    return torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, cropped.flip(2), cropped)


def _jitter(images: Tensor) -> Tensor:
    """Brightness, and then contrast and saturation as one colour matrix."""
    pixels = images.flatten(1, 2)
    draws = torch.rand(3, len(pixels), 1, 1, device=pixels.device)
    brightness, contrast, saturation = 1 + _JITTER * (2 * draws - 1)
    pixels = pixels.mul_(brightness).clamp_(max=255)
    luma = _constant(_LUMA, pixels)[:, None]
    mix = saturation * torch.eye(3, device=pixels.device) + (1 - saturation) * luma
    grey = (pixels @ luma).mean(1, keepdim=True)
    return pixels.bmm(contrast * mix).add_((1 - contrast) * grey).clamp_(0, 255).view_as(images)
