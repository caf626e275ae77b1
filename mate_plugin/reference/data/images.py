"""The images of one class, as files, as a sheet of tiles or as rows of an array."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from mate_plugin.reference.data.errors import DataError
from mate_plugin.reference.data.tree import Node

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

TILE, SHEET_COLUMNS, SHEET_ROWS = 32, 24, 25


class ClassImages(Protocol):
    def __len__(self) -> int: ...

    def sizes(self) -> Iterable[tuple[int, int]]:
        """The widths and heights that occur, found without decoding."""

    def decode(self, size: int) -> Iterable[np.ndarray]:
        """Each image as uint8 of shape (size, size, 3)."""


@dataclass(frozen=True)
class ImageFiles:
    files: list[Node]

    def __len__(self) -> int:
        return len(self.files)

    def sizes(self) -> Iterator[tuple[int, int]]:
        for file in self.files:
            with _open_image(file) as image:
                size = image.size
            yield size

    def decode(self, size: int) -> Iterator[np.ndarray]:
        return (_fit(_read_rgb(file), size) for file in self.files)


@dataclass(frozen=True)
class Sheet:
    file: Node

    def __len__(self) -> int:
        return SHEET_COLUMNS * SHEET_ROWS

    def sizes(self) -> list[tuple[int, int]]:
        return [(TILE, TILE)]

    def decode(self, size: int) -> Iterator[np.ndarray]:
        sheet = _read_rgb(self.file)
        if sheet.shape[:2] != (SHEET_ROWS * TILE, SHEET_COLUMNS * TILE):
            raise DataError(
                f"{self.file} is not a sheet of {SHEET_COLUMNS} x {SHEET_ROWS} tiles of {TILE} px. "
                "Put single images in a folder for each class."
            )
        grid = sheet.reshape(SHEET_ROWS, TILE, SHEET_COLUMNS, TILE, 3).swapaxes(1, 2)
        return (_fit(tile, size) for row in grid for tile in row)


@dataclass(frozen=True)
class ArrayRows:
    pixels: np.ndarray  # (N, H, W, 3), shared by the classes of a file
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def sizes(self) -> list[tuple[int, int]]:
        return [(self.pixels.shape[2], self.pixels.shape[1])]

    def decode(self, size: int) -> Iterator[np.ndarray]:
        return (_fit(self.pixels[row], size) for row in self.rows)


@contextmanager
def _open_image(file: Node) -> Iterator["Picture"]:
    from PIL import Image

    try:
        with file.open("rb") as stream, Image.open(stream) as image:
            yield image
    except Exception as error:  # each of Pillow's decoders fails with its own types
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DataError(
            f"{file} cannot be read as an image ({cause}). Replace or remove it."
        ) from error


def _read_rgb(file: Node) -> np.ndarray:
    """Decode a file to upright 8-bit RGB, with white behind anything transparent."""
    from PIL import Image, ImageOps

    with _open_image(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise ValueError("floating-point pixels have no fixed range")
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255, not scale it
            grey = (np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)
            return np.stack([grey] * 3, axis=-1)
        if image.mode.endswith("A") or "transparency" in image.info:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image.convert("RGB"))


def _fit(pixels: np.ndarray, size: int) -> np.ndarray:
    """Scale the shorter side to `size` and keep the centre."""
    if pixels.shape[:2] == (size, size):
        return pixels
    from PIL import Image, ImageOps

    return np.asarray(ImageOps.fit(Image.fromarray(pixels), (size, size), Image.Resampling.BICUBIC))
