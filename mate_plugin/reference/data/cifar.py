"""CIFAR-FS (Bertinetto et al. 2019) from the files of CIFAR-100 (Krizhevsky 2009)."""

from functools import partial

import numpy as np

from .catalogue import Catalogue, DataSet
from .images import ArrayRows
from .pickles import read_labels
from .tree import Node, files
from .unpickle import as_text, read_pickle, wrong_content

SIDE = 32
_NAMES = {
    "train": """
        apple aquarium_fish bear bee bottle bowl boy bridge bus can castle caterpillar chair clock
        cloud cockroach couch cup dinosaur dolphin elephant forest girl hamster house kangaroo
        keyboard lawn_mower lion lizard lobster mountain mouse mushroom oak_tree orange orchid
        palm_tree pear pine_tree plate porcupine possum rabbit raccoon ray road seal shrew skunk
        skyscraper snake spider squirrel streetcar sunflower tank tiger train trout tulip turtle
        willow_tree wolf
    """,
    "val": """
        beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle
        otter sea shark television tractor
    """,
    "test": """
        baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail
        sweet_pepper table telephone wardrobe whale woman worm
    """,
}
CIFAR_FS_CLASSES = {split: names.split() for split, names in _NAMES.items()}


def cifar_100(folder: Node) -> list[DataSet]:
    """The pickles `train`, `test` and `meta` of the Python version."""
    named = {file.name: file for file in files(folder, "")}
    if not named.keys() >= {"train", "test", "meta"}:
        return []
    parts = [named["train"], named["test"], named["meta"]]
    return [DataSet(folder, parts, partial(_read, *parts))]


def _read(train: Node, test: Node, meta: Node) -> Catalogue:
    """Pool CIFAR-100's two parts, which share all classes, and divide them by class."""
    pixels, labels = map(np.concatenate, zip(_read_part(train), _read_part(test), strict=True))
    names = read_pickle(meta, "fine_label_names")["fine_label_names"]
    if not isinstance(names, list):
        raise wrong_content(meta, "'fine_label_names' is not a list")
    rows = {as_text(name): np.flatnonzero(labels == label) for label, name in enumerate(names)}

    def images_of(name: str) -> ArrayRows:
        if not len(rows.get(name, ())):
            raise wrong_content(meta, f"it leads to no images of class {name!r}")
        return ArrayRows(pixels, rows[name])

    return {
        split: {name: images_of(name) for name in classes}
        for split, classes in CIFAR_FS_CLASSES.items()
    }


def _read_part(file: Node) -> tuple[np.ndarray, np.ndarray]:
    content = read_pickle(file, "data", "fine_labels")
    planes = content["data"]
    if not (
        isinstance(planes, np.ndarray)
        and planes.dtype == np.uint8
        and planes.shape[1:] == (3 * SIDE * SIDE,)
    ):
        raise wrong_content(file, "'data' is not a uint8 array of shape (N, 3072)")
    pixels = np.asarray(planes).reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1)
    return pixels, read_labels(content, "fine_labels", len(pixels), file)
