"""What every form is read into: for each split, its classes and where their images are."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations

from .errors import DataError
from .images import ClassImages
from .tree import Node

SPLITS = ("train", "val", "test")
SPLIT_NAME = re.compile(r"(?:meta[-_]?)?(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?)")

# A class is known by its name, or by an id where the form has no names.
Classes = Mapping[str, ClassImages] | Mapping[int, ClassImages]
Catalogue = Mapping[str, Classes]


@dataclass(frozen=True)
class DataSet:
    """A data set that has been recognised but not yet read."""

    location: Node  # the path that picks this data set out from its neighbours
    sources: list[Node]  # every file or folder that `read` depends on
    read: Callable[[], Catalogue]
    says_its_splits: bool = True  # or else we divide its classes


def split_called(name: str) -> str | None:
    """The split that a name such as `meta-train` or `Validation` stands for."""
    match = SPLIT_NAME.fullmatch(name.lower())
    return "".join(match.groups("")) if match else None


def by_split(named: Iterable[tuple[str, Node]]) -> dict[str, Node]:
    """Key files or folders by the split that their names stand for, and drop the others."""
    found: dict[str, Node] = {}
    for name, node in named:
        split = split_called(name)
        if split in found:
            raise DataError(f"{found[split]} and {node} are both the {split} split. Move one away.")
        if split:
            found[split] = node
    return {split: found[split] for split in SPLITS if split in found}


def class_in_two_splits(name: object, first: object, second: object) -> DataError:
    return DataError(
        f"Class {name!r} is in both {first} and {second}. "
        "Few-shot splits must not share a class: remove it from one of them."
    )


def check_names_are_disjoint(catalogue: Catalogue) -> None:
    for first, second in combinations(catalogue, 2):
        for name in catalogue[first]:
            if isinstance(name, str) and name in catalogue[second]:
                raise class_in_two_splits(name, first, second)
