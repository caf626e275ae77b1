"""Forms in which the layout of the folders says everything."""

import hashlib

from mate_plugin.reference.data.catalogue import DataSet, by_split, split_called
from mate_plugin.reference.data.errors import DataError
from mate_plugin.reference.data.images import ImageFiles, Sheet
from mate_plugin.reference.data.tree import Node, entries, files, subfolders

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".jp2", ".png", ".webp", ".avif", ".heic", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)
VAL_SHARE, TEST_SHARE, USUAL_WAY = 0.16, 0.20, 5


def split_folders(folder: Node) -> list[DataSet]:
    """`{train,val,test}/<class>/*`."""
    parts = _split_subfolders(folder)
    if not any(_holds_images(one) for part in parts.values() for one in subfolders(part)):
        return []

    def read() -> dict[str, dict[str, ImageFiles]]:
        return {split: read_classes(subfolders(part)) for split, part in parts.items()}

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
    filled = [one for one in classes if _holds_images(one)]
    if len(filled) < max(2, len(classes) / 2) or all(split_called(one.name) for one in filled):
        return []

    def read() -> dict[str, dict[str, ImageFiles]]:
        if len(classes) < 3:
            raise DataError(
                f"{folder} holds {len(classes)} classes, too few to give train, val and test "
                "their own. Add classes: 5-way episodes need 15."
            )
        return {split: read_classes(share) for split, share in _divide(classes).items()}

    return [DataSet(folder, classes, read)]


def read_classes(folders: list[Node]) -> dict[str, ImageFiles]:
    classes = {}
    for folder in folders:
        images = files(folder, *IMAGE_SUFFIXES)
        if not images:
            raise DataError(
                f"Class {folder.name!r} has no images. Put them directly in {folder}, "
                "or remove the class."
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
    return bool(files(folder, *IMAGE_SUFFIXES))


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
