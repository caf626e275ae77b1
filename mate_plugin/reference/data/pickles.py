"""Forms with one pickle a split: MetaOptNet's and rfs's, and Ren's and learn2learn's."""

import hashlib
import re
from functools import partial
from itertools import combinations, product
from typing import Any

import numpy as np

from .catalogue import Catalogue, DataSet, by_split, class_in_two_splits
from .images import ArrayRows
from .tree import Node, files
from .unpickle import as_text, read_pickle, wrong_content

# Further images of the training classes, despite the names.
TRAINING_EXTRAS = ("train_phase_val", "train_phase_test")
FAMILY_AND_SPLIT = re.compile(r"(.*?)(?:train_phase_)?([a-z]*)")


def split_pickles(folder: Node) -> list[DataSet]:
    """`<family>{train,val,test}.pickle` or `.pkl`: one data set for each family."""
    families: dict[str, list[tuple[str, Node]]] = {}
    for file in files(folder, ".pickle", ".pkl"):
        stem = file.stem.lower()
        is_extra = stem.endswith(TRAINING_EXTRAS) or "bookkeeping" in stem  # learn2learn's index
        if not is_extra and (match := FAMILY_AND_SPLIT.fullmatch(stem)):
            families.setdefault(match[1], []).append((match[2], file))
    return [
        DataSet(next(iter(parts.values())), list(parts.values()), partial(_read_splits, parts))
        for parts in map(by_split, families.values())
        if parts
    ]


def integers(values: Any, file: Node, what: str) -> np.ndarray:
    is_flat = isinstance(values, list | tuple | range) and all(map(np.isscalar, values))
    array = np.asarray(values) if is_flat or isinstance(values, np.ndarray) else np.empty(0)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise wrong_content(file, f"{what} is empty or is not a list of whole numbers")
    return array


def read_labels(content: dict[str, Any], key: str, n_images: int, file: Node) -> np.ndarray:
    labels = integers(content.get(key), file, repr(key))
    if len(labels) != n_images:
        raise wrong_content(file, f"it has {n_images} images but {len(labels)} labels")
    return labels


def _read_splits(parts: dict[str, Node]) -> Catalogue:
    catalogue = {split: _read_classes(file) for split, file in parts.items()}
    prints = {split: _fingerprints(classes) for split, classes in catalogue.items()}
    for first, second in combinations(parts, 2):
        if (shared := _shared_class(prints[first], prints[second])) is not None:
            raise class_in_two_splits(shared, parts[first], parts[second])
    return catalogue


def _read_classes(file: Node) -> dict[Any, ArrayRows]:
    content = read_pickle(file)
    key = "image_data" if "image_data" in content else "data"
    pixels = content.get(key)
    if not (
        isinstance(pixels, np.ndarray)
        and pixels.dtype == np.uint8
        and pixels.shape[3:] == (3,)
        and pixels.size
    ):
        raise wrong_content(file, f"{key!r} is not a uint8 array of shape (N, H, W, 3)")
    find_rows = _rows_from_class_dict if key == "image_data" else _rows_from_labels
    rows = find_rows(content, len(pixels), file)
    return {name: ArrayRows(np.asarray(pixels), rows[name]) for name in rows}


def _rows_from_labels(content: dict[str, Any], n_images: int, file: Node) -> dict[Any, np.ndarray]:
    labels = read_labels(content, "labels", n_images, file)
    rows = {int(label): np.flatnonzero(labels == label) for label in np.unique(labels)}
    ids = content.get("catname2label")
    if isinstance(ids, dict):
        names = {label: as_text(name) for name, label in ids.items() if isinstance(label, int)}
        if rows.keys() <= names.keys():
            return {names[label]: rows[label] for label in rows}
    return rows


def _rows_from_class_dict(
    content: dict[str, Any], n_images: int, file: Node
) -> dict[Any, np.ndarray]:
    class_dict = content.get("class_dict")
    if not isinstance(class_dict, dict):
        raise wrong_content(file, "it has no dictionary 'class_dict'")
    classes = {}
    for key, listed in class_dict.items():
        name = key if isinstance(key, int) else as_text(key)
        rows = classes[name] = integers(listed, file, f"class {name!r}")
        if rows.min() < 0 or rows.max() >= n_images or len(set(rows)) < len(rows):
            raise wrong_content(file, f"class {name!r} repeats a row or lists one that is missing")
    if len(set(map(type, classes))) > 1:
        raise wrong_content(file, "'class_dict' mixes names and ids")
    return classes


def _fingerprints(classes: dict[Any, ArrayRows]) -> dict[Any, set[bytes]]:
    return {
        name: {hashlib.sha256(images.pixels[row].tobytes()).digest() for row in images.rows}
        for name, images in classes.items()
    }


def _shared_class(first: dict[Any, set[bytes]], second: dict[Any, set[bytes]]) -> Any:
    """A class of the first split that is also in the second, or None.

    Equal ids prove nothing when each split is numbered afresh from the same start, so the images
    are compared too. A few equal ones are let through: CIFAR-100 has some under two labels.
    """
    ids = [{name for name in split if isinstance(name, int)} for split in (first, second)]
    if ids[0] & ids[1] and min(ids[0]) != min(ids[1]):
        return min(ids[0] & ids[1])
    for (name, ours), theirs in product(first.items(), second.values()):
        if len(ours & theirs) > max(1, min(len(ours), len(theirs)) / 2):
            return name
    return None
