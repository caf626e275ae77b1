"""From a path to the images and labels of one split."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mate_plugin.reference.data.cache import Arrays, Cache
from mate_plugin.reference.data.catalogue import (
    SPLITS,
    Catalogue,
    Classes,
    DataSet,
    check_names_are_disjoint,
)
from mate_plugin.reference.data.download import download_cifar_100
from mate_plugin.reference.data.errors import DataError
from mate_plugin.reference.data.recognise import FORMS_HELP, recognise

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
    try:
        arrays = _load_arrays(recognise(_locate(path)), split, image_size)
    except OSError as error:
        raise DataError(f"{error}. Check that it exists and that you may read it.") from error
    return Split(arrays["images"], arrays["labels"], tuple(arrays["classes"].tolist()))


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


def _load_arrays(data_set: DataSet, split: str, image_size: int | None) -> Arrays:
    @functools.cache
    def catalogue() -> Catalogue:
        content = data_set.read()
        check_names_are_disjoint(content)
        if not content.get(split):
            raise DataError(
                f"The data set at {data_set.location} has no classes for {split!r}. "
                "Add that split in the same form as the others."
            )
        return content

    cache = Cache(data_set.sources)
    size = image_size or int(
        cache.get("size", lambda: {"size": np.array(_natural_size(catalogue()))})["size"]
    )
    return cache.get(f"{split}-{size}", lambda: _decode(catalogue()[split], split, size))


def _natural_size(catalogue: Catalogue) -> int:
    """The size for the whole data set, so that its splits agree."""
    sizes = (
        size for split in catalogue.values() for images in split.values() for size in images.sizes()
    )
    width, height = next(sizes)
    is_kept = width == height <= LARGEST_KEPT_SIZE and all(one == (width, height) for one in sizes)
    return width if is_kept else DEFAULT_SIZE


def _decode(classes: Classes, split: str, size: int) -> Arrays:
    from tqdm import tqdm

    ordered = sorted(classes.items())
    counts = [len(images) for _, images in ordered]
    decoded = (image for _, images in ordered for image in images.decode(size))
    pixels = np.empty((sum(counts), size, size, 3), np.uint8)
    progress = tqdm(decoded, f"Decoding {split}", len(pixels), leave=False, disable=None)
    for row, image in enumerate(progress):
        pixels[row] = image
    return {
        "images": pixels,
        "labels": np.repeat(np.arange(len(ordered), dtype=np.int64), counts),
        "classes": np.array([str(name) for name, _ in ordered]),
    }
