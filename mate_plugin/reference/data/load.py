"""From a path to the images and labels of one split."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .cache import Arrays, Cache
from .catalogue import (
    SPLITS,
    Catalogue,
    Classes,
    check_names_are_disjoint,
)
from .download import download_cifar_100
from .errors import DataError
from .images import ClassImages, ImageFiles
from .pixels import Levels
from .recognise import FORMS_HELP, recognise

DEFAULT_SIZE, LARGEST_KEPT_SIZE = 84, 128


@dataclass(frozen=True, eq=False)
class Split:
    """The images of one split, grouped by class.

    Attributes:
        images: uint8, (N, H, W, 3).
        labels: int64, (N,): indices into `classes`.
        classes: The classes' names.

    Examples:
        >>> split = Split(np.zeros((2, 32, 32, 3), np.uint8), np.array([0, 1]), ("cat", "dog"))
        >>> split.classes[split.labels[1]]
        'dog'
    """

    images: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]


def load_split(
    path: str | os.PathLike[str] | None, split: str, *, image_size: int | None = None
) -> Split:
    """Read the "train", "val" or "test" split of the data set at `path`, whatever its form.

    `path` is the data set's folder or archive, one of its files, or a folder above it. With None
    or "cifar-fs", CIFAR-FS is downloaded. Decoded images are cached on disk.

    Images are scaled and centre-cropped to `image_size`. By default a data set of equal squares
    of up to 128 px keeps its size, and any other gets 84. Unusable data raises `DataError`.

    Examples:
        >>> load_split("datasets/cifar-fs", "train").images.shape  # doctest: +SKIP
        (38400, 32, 32, 3)
    """
    if split not in SPLITS:
        raise ValueError(f"split must be one of {SPLITS}, not {split!r}.")
    if image_size is not None and image_size < 1:
        raise ValueError(f"image_size must be positive or None, not {image_size}.")
    with _explaining_os_errors():
        reader = _Reader(path)
        arrays = reader.arrays(split, image_size or reader.own_size() or DEFAULT_SIZE)
    return Split(arrays["images"], arrays["labels"], tuple(arrays["classes"].tolist()))


def own_size(path: str | os.PathLike[str] | None) -> int | None:
    """The side of the data set's images, if they are all the same small square."""
    with _explaining_os_errors():
        return _Reader(path).own_size()


def would_join(path: str, folder: Path) -> bool:
    """Whether a new `folder` would be read as a part of the data set at `path`."""
    with _explaining_os_errors():
        data_set = recognise(_locate(path))
    places = data_set.sources if data_set.says_its_splits else [data_set.location]
    return any(folder.resolve().is_relative_to(Path(str(place)).resolve()) for place in places)


@contextmanager
def _explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{error}. Check that it exists and that you may read it.") from error


def _locate(path: str | os.PathLike[str] | None) -> Path:
    if path is not None and (local := Path(path).expanduser()).exists():
        return Path(os.path.abspath(local))  # noqa: PTH100 (a link's own name tells its form)
    name = "cifar-fs" if path is None else os.fspath(path).lower()
    if name == "cifar-fs":
        return download_cifar_100().absolute()
    if name == "miniimagenet":
        raise DataError(
            "miniImageNet is not downloaded for you, because ImageNet's terms of access apply. "
            "Accept them at image-net.org, get a copy through the MetaOptNet, FEAT or learn2learn "
            f"project, and pass its path. {FORMS_HELP}"
        )
    raise DataError(f"{path} does not exist. Pass a data set's path, or 'cifar-fs' to download it.")


class _Reader:
    """Reads no more of a data set than the cache lacks. Its splits share one size and scale."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.data_set = recognise(_locate(path))
        self.cache = Cache(self.data_set.sources)

    @functools.cached_property
    def catalogue(self) -> Catalogue:
        content = self.data_set.read()
        check_names_are_disjoint(content)
        return content

    @functools.cached_property
    def levels(self) -> Levels:
        def measure() -> Arrays:
            listed = (one.files for one in self._all_images() if isinstance(one, ImageFiles))
            return {"levels": np.array(Levels.of(file for files in listed for file in files))}

        return Levels(*self.cache.get("levels", measure)["levels"].tolist())

    def own_size(self) -> int | None:
        def measure() -> Arrays:
            sizes = (size for images in self._all_images() for size in images.sizes())
            width, height = first = next(sizes, (0, 0))
            is_kept = width == height <= LARGEST_KEPT_SIZE and all(one == first for one in sizes)
            return {"size": np.array(width if is_kept else 0)}

        return int(self.cache.get("size", measure)["size"]) or None

    def arrays(self, split: str, size: int) -> Arrays:
        def decode() -> Arrays:
            if not self.catalogue.get(split):
                raise DataError(
                    f"The data set at {self.data_set.location} has no classes for {split!r}. "
                    "Add that split in the same form as the others."
                )
            return _decode(self.catalogue[split], split, size, lambda: self.levels)

        return self.cache.get(f"{split}-{size}", decode)

    def _all_images(self) -> Iterator[ClassImages]:
        return (images for classes in self.catalogue.values() for images in classes.values())


def _decode(classes: Classes, split: str, size: int, levels: Callable[[], Levels]) -> Arrays:
    from tqdm import tqdm

    ordered = sorted(classes.items())
    counts = [len(images) for _, images in ordered]
    decoded = (image for _, images in ordered for image in images.decode(size, levels))
    pixels = np.empty((sum(counts), size, size, 3), np.uint8)
    progress = tqdm(decoded, f"Decoding {split}", len(pixels), leave=False, disable=None)
    for row, image in enumerate(progress):
        pixels[row] = image
    return {
        "images": pixels,
        "labels": np.repeat(np.arange(len(ordered), dtype=np.int64), counts),
        "classes": np.array([str(name) for name, _ in ordered]),
    }
