"""Telling from the files which data set a path means."""

from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from .archives import ARCHIVE_SUFFIXES, open_archive
from .catalogue import DataSet
from .cifar import cifar_100
from .errors import DataError
from .folders import class_folders, has_images_below, repeats_classes, sheets, split_folders
from .listings import class_lists, csv_tables
from .pickles import TRAINING_EXTRAS, split_pickles
from .tree import Node, files, subfolders

# The forms that say which class is in which split. Within one folder the first to match wins.
SPLIT_FORMS = (cifar_100, split_pickles, split_folders, sheets, class_lists, csv_tables)
SEARCH_DEPTH = 3
FORMS_HELP = """These forms are read, from a folder or from a tar or zip archive:
  {train,val,test}/<class>/<image>, or {train,val,test}/<class>.webp sheets
  <class>/<image>
  {train,val,test}.csv with images/<image>
  splits/<name>/{train,val,test}.txt with data/<class>/<image>
  *{train,val,test}.pickle or .pkl (MetaOptNet, rfs, Ren, learn2learn)
  cifar-100-python.tar.gz"""


def recognise(path: Path) -> DataSet:
    """The one data set that `path` is, holds or is a part of."""
    if path.is_dir():
        return _only(_in_folder(path) or _around(path) or _search(path), path)
    if path.suffix.lower() in ARCHIVE_SUFFIXES:
        return _archived(path)
    if path.stem.lower().endswith(TRAINING_EXTRAS):
        raise DataError(
            f"{path} holds more images of the training classes and is not one of the splits. "
            "Pass its folder."
        )
    return _only(_around(path), path)


def _in_folder(folder: Node) -> list[DataSet]:
    return next(filter(None, (form(folder) for form in SPLIT_FORMS)), [])


def _around(path: Path) -> list[DataSet]:
    """The data sets of which `path` is one file or folder, or the folder of the listings."""
    for folder in path.parents[:SEARCH_DEPTH]:
        with suppress(OSError, DataError):  # the neighbours may have nothing to do with `path`
            found = [one for form in SPLIT_FORMS for one in form(folder) if _uses(one, path)]
            if found and not repeats_classes(folder):
                return found
    return []


def _uses(data_set: DataSet, path: Path) -> bool:
    return any(
        isinstance(source, Path) and path in (source, source.parent) for source in data_set.sources
    )


def _search(root: Node) -> list[DataSet]:
    """The data sets at or below `root`. Archives count only where nothing is unpacked."""
    found: list[DataSet] = []
    archives: list[Node] = []
    routes: list[list[Node]] = []  # to the folders of classes
    pending: list[list[Node]] = [[root]]  # each with the folders above it
    for *above, folder in pending:
        here = _in_folder(folder) or class_folders(folder)
        found += here
        if here and not here[0].says_its_splits:
            routes.append([*above, folder])
        if not here and len(above) < SEARCH_DEPTH:
            archives += files(folder, *ARCHIVE_SUFFIXES)
            pending += [[*above, folder, below] for below in subfolders(folder)]
    if len(found) == len(routes) == 1:
        _refuse_images_beside(routes[0])
    return _without_copies(found) or [_archived(archive) for archive in archives]


def _refuse_images_beside(route: list[Node]) -> None:
    """Class folders that lie deeper than other images may be only some of the classes."""
    for folder, taken in pairwise(route):
        for other in subfolders(folder):
            if other != taken and has_images_below(other):
                raise DataError(
                    f"{other} holds images, but the class folders are in {route[-1]}. Put all "
                    f"classes at one depth, or pass {route[-1]} to use those alone."
                )


def _without_copies(found: list[DataSet]) -> list[DataSet]:
    """learn2learn copies a data set into `processed/`, and keeps the original."""
    copies = [one for one in found if one.location.name.lower() == "processed"]
    if len(found) != 2 or len(copies) != 1:
        return found
    first, second = ({split: set(names) for split, names in one.read().items()} for one in found)
    return copies if first == second else found


def _archived(file: Node) -> DataSet:
    return DataSet(file, [file], lambda: _only(_search(open_archive(file)), file).read())


def _only(found: list[DataSet], path: Node) -> DataSet:
    if not found:
        raise DataError(f"No data set was recognised in {path}. {FORMS_HELP}")
    if len(found) > 1:
        choices = "".join(f"\n  {one.location}" for one in found[:10])
        unpack = "Unpack it and pass" if path.suffix.lower() in ARCHIVE_SUFFIXES else "Pass"
        raise DataError(f"{path} holds {len(found)} data sets. {unpack} one of them:{choices}")
    return found[0]
