"""Forms in which the layout of the folders says everything."""

import hashlib
import os
from collections.abc import Iterator

from .catalogue import DataSet, by_split, split_called
from .errors import DataError
from .images import ImageFiles, Sheet
from .pixels import IMAGE_SUFFIXES, is_image
from .tree import Node, entries, files, is_dangling, subfolders

VAL_SHARE, TEST_SHARE, USUAL_WAY = 0.16, 0.20, 5


def split_folders(folder: Node) -> list[DataSet]:
    """`{train,val,test}/<class>/*`."""
    parts = _split_subfolders(folder)
    if not any(has_images_below(one) for part in parts.values() for one in subfolders(part)):
        return []
    if len(parts) == 1 and _looks_like_a_class(*parts.values()) and class_folders(folder):
        return []  # `train` is a class of railway pictures, with a subfolder

    def read() -> dict[str, dict[str, ImageFiles]]:
        return {split: read_classes(class_level(part)) for split, part in parts.items()}

    return [DataSet(folder, list(parts.values()), read)]


def sheets(folder: Node) -> list[DataSet]:
    """`{train,val,test}/<class>.webp`."""
    parts = _split_subfolders(folder)
    found = {split: files(part, ".webp") for split, part in parts.items()}
    if sum(map(bool, found.values())) < 2:  # a lone `train` may be a class of railway pictures
        return []
    catalogue = {split: {file.stem: Sheet(file) for file in found[split]} for split in found}
    return [DataSet(folder, list(parts.values()), lambda: catalogue)]


def class_folders(folder: Node) -> list[DataSet]:
    """`<class>/*`, with no split given."""
    classes = subfolders(folder)
    filled = [one for one in classes if _looks_like_a_class(one)]
    if len(filled) < max(2, len(classes) / 2) or all(split_called(one.name) for one in filled):
        return []

    def read() -> dict[str, dict[str, ImageFiles]]:
        if len(class_level(folder)) < 3:
            raise DataError(
                f"{folder} holds {len(classes)} classes, too few to give train, val and test "
                "their own. Add classes: 5-way episodes need 15."
            )
        return {split: read_classes(share) for split, share in _divide(classes).items()}

    return [DataSet(folder, entries(folder), read, says_its_splits=False)]


def read_classes(folders: list[Node]) -> dict[str, ImageFiles]:
    classes = {}
    for folder in folders:
        images = []
        for found in images_in(folder):
            if isinstance(found, DataError):
                raise found
            images.append(found)
        if not images:
            raise DataError(
                f"Class {folder.name!r} has no images. Put them in {folder}, or remove the class."
            )
        groups = [] if _holds_images(folder) else list(filter(has_images_below, subfolders(folder)))
        if len(groups) > 1:
            raise DataError(
                f"{folder} holds only folders, such as {groups[0].name!r} and {groups[1].name!r}. "
                "If each is a class, move them up beside it. If they are one class, put at least "
                "one of its images directly in it."
            )
        classes[folder.name] = ImageFiles(images)
    return classes


def repeats_classes(folder: Node) -> bool:
    """Whether the splits in `folder` divide the images of each class, as for a plain classifier."""
    parts = _split_subfolders(folder).values()
    names = [{one.name for one in subfolders(part)} for part in parts]
    return len(names) > 1 and all(one and one == names[0] for one in names)


def _split_subfolders(folder: Node) -> dict[str, Node]:
    named = (entry for entry in entries(folder) if split_called(entry.name))
    return by_split((entry.name, entry) for entry in named if entry.is_dir())


def _holds_images(folder: Node) -> bool:
    return bool(files(folder, *IMAGE_SUFFIXES)) or any(map(_is_image_file, entries(folder)))


def _is_image_file(node: Node) -> bool:
    return not node.is_dir() and not is_dangling(node) and is_image(node)


def has_images_below(folder: Node, depth: int = 4) -> bool:
    below = subfolders(folder) if depth else []
    return _holds_images(folder) or any(has_images_below(one, depth - 1) for one in below)


def _looks_like_a_class(folder: Node) -> bool:
    """`<class>/<image>`, or `<class>/images/<image>`. With a table beside, it is a data set."""
    if _holds_images(folder):
        return True
    below = subfolders(folder)
    return len(below) == 1 and not files(folder, ".csv") and _holds_images(below[0])


def class_level(folder: Node) -> list[Node]:
    """The classes in `folder`, which must hold no image outside them."""
    for entry in entries(folder):
        if is_dangling(entry):
            raise _dangling(entry)
        if _is_image_file(entry):
            raise DataError(f"{entry} is in no class. Move it into a class's folder, or away.")
    return subfolders(folder)


def images_in(folder: Node, above: frozenset[str] = frozenset()) -> Iterator[Node | DataError]:
    """At any depth. An error stands for each place that cannot be searched."""
    if (real := os.path.realpath(str(folder))) in above:
        yield DataError(f"{folder} is a link to a folder that it is in. Remove it.")
        return
    try:
        found = entries(folder)
    except OSError as error:
        found = []
        yield DataError(f"{folder} cannot be read: {error.strerror}.")
    for entry in found:
        try:
            if is_dangling(entry):
                yield _dangling(entry)
            elif entry.is_dir():
                yield from images_in(entry, above | {real})
            elif is_image(entry):
                yield entry
        except OSError as error:
            yield DataError(f"{entry} cannot be read: {error.strerror}.")


def _dangling(link: Node) -> DataError:
    return DataError(f"{link} is a link to something that is not there. Mend or remove it.")


def _divide(classes: list[Node]) -> dict[str, list[Node]]:
    """Deal the classes out by a hash of their names, which is the same on every machine."""
    shuffled = sorted(
        classes, key=lambda one: hashlib.sha256(one.name.encode(errors="replace")).digest()
    )
    fewest = min(USUAL_WAY, len(classes) // 3)
    val, test = (max(fewest, round(share * len(classes))) for share in (VAL_SHARE, TEST_SHARE))
    return {
        "train": shuffled[val + test :],
        "val": shuffled[:val],
        "test": shuffled[val : val + test],
    }
