"""The images of one class, as files, as a sheet of tiles or as rows of an array."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .errors import DataError
from .pixels import Levels, fit, open_image, read_rgb
from .tree import Node

TILE, SHEET_COLUMNS, SHEET_ROWS = 32, 24, 25


class ClassImages(Protocol):
    def __len__(self) -> int: ...

    def sizes(self) -> Iterable[tuple[int, int]]:
        """The widths and heights that occur, found without decoding."""

    def decode(self, size: int, levels: Callable[[], Levels]) -> Iterable[np.ndarray]:
        """Each image as uint8 of shape (size, size, 3)."""


@dataclass(frozen=True)
class ImageFiles:
    files: list[Node]

    def __len__(self) -> int:
        return len(self.files)

    def sizes(self) -> Iterator[tuple[int, int]]:
        for file in self.files:
            with open_image(file) as image:
                size = image.size
            yield size

    def decode(self, size: int, levels: Callable[[], Levels]) -> Iterator[np.ndarray]:
        return (read_rgb(file, size, levels) for file in self.files)


@dataclass(frozen=True)
class Sheet:
    file: Node

    def __len__(self) -> int:
        return SHEET_COLUMNS * SHEET_ROWS

    def sizes(self) -> list[tuple[int, int]]:
        return [(TILE, TILE)]

    def decode(self, size: int, levels: Callable[[], Levels]) -> Iterator[np.ndarray]:
        sheet = read_rgb(self.file, None, levels)
        if sheet.shape[:2] != (SHEET_ROWS * TILE, SHEET_COLUMNS * TILE):
            raise DataError(
                f"{self.file} is not a sheet of {SHEET_COLUMNS} x {SHEET_ROWS} tiles of {TILE} px. "
                "Put single images in a folder for each class."
            )
        grid = sheet.reshape(SHEET_ROWS, TILE, SHEET_COLUMNS, TILE, 3).swapaxes(1, 2)
        return (_resized(tile, size) for row in grid for tile in row)


@dataclass(frozen=True)
class ArrayRows:
    pixels: np.ndarray  # (N, H, W, 3), shared by the classes of a file
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def sizes(self) -> list[tuple[int, int]]:
        return [(self.pixels.shape[2], self.pixels.shape[1])]

    def decode(self, size: int, levels: Callable[[], Levels]) -> Iterator[np.ndarray]:
        return (_resized(self.pixels[row], size) for row in self.rows)


def _resized(pixels: np.ndarray, size: int) -> np.ndarray:
    if pixels.shape[:2] == (size, size):
        return pixels
    from PIL import Image

    return fit(Image.fromarray(pixels), size)
