"""A run's data, as its settings ask for it."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..data import DataError, Split, load_split
from ..data.load import own_size
from ..settings import Settings


def load_splits(settings: Settings, split: str, paths: Sequence[str] | None = None) -> list[Split]:
    """One split of each data set, all at one size."""
    paths, size = paths or settings.data, settings.size
    if settings.enlarge_in_batches:
        size = min(size, max(own_size(path) or size for path in paths))
    return [load_split(path, split, image_size=size) for path in paths]


def checksum(splits: Sequence[Split]) -> int:
    total = 0
    for split in splits:
        total = zlib.crc32(split.images.data, zlib.crc32(split.labels.data, total))
    return total


@contextmanager
def blaming(split: str, options: str) -> Iterator[None]:
    """Name the options behind episodes that a split is too small for."""
    try:
        yield
    except DataError as error:
        raise DataError(f"In the {split} split: {error} The options are {options}.") from None
