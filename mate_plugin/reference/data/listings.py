"""Forms in which text files assign classes or images to the splits."""

import csv
import unicodedata
from collections.abc import Iterator
from functools import partial

from .catalogue import Catalogue, DataSet, by_split, class_in_two_splits
from .errors import DataError
from .folders import read_classes
from .images import ImageFiles
from .tree import Node, entries, files, subfolder, subfolders

SEPARATORS = ",;\t|"
COLUMNS = ("filename", "label")


def class_lists(folder: Node) -> list[DataSet]:
    """r2d2's `data/<class>/*` and `splits/<name>/{train,val,test}.txt`."""
    data, splits = subfolder(folder, "data"), subfolder(folder, "splits")
    if not data or not splits:
        return []
    return [
        DataSet(scheme, [data, *lists.values()], partial(_read_lists, data, lists))
        for scheme in subfolders(splits)
        if (lists := _listings(scheme, ".txt"))
    ]


def csv_tables(folder: Node) -> list[DataSet]:
    """Ravi and Larochelle's `images/*` and `{train,val,test}.csv`, beside it or in `split/`."""
    images = subfolder(folder, "images")
    if not images:
        return []
    for place in (folder, subfolder(folder, "split", "splits")):
        if place and (tables := _listings(place, ".csv")):
            read = partial(_read_tables, images, tables)
            return [DataSet(folder, [images, *tables.values()], read)]
    return []


class _Index:
    """Finds what a typed name means in a folder. Case counts only where it tells entries apart."""

    def __init__(self, folder: Node, nodes: list[Node]) -> None:
        self.folder = folder
        self.by_folded_name: dict[str, list[Node]] = {}
        for node in nodes:
            self.by_folded_name.setdefault(_fold(node.name), []).append(node)

    def find(self, name: str, where: str) -> Node:
        alike = self.by_folded_name.get(_fold(name), [])
        for node in alike:
            if len(alike) == 1 or node.name == name:
                return node
        raise DataError(
            f"{where}: {name!r} is not in {self.folder}. Add it, or correct or delete the line."
        )


def _fold(name: str) -> str:
    """A name without the differences that typing brings: case, width, a final full stop."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _listings(folder: Node, suffix: str) -> dict[str, Node]:
    return by_split((file.stem, file) for file in files(folder, suffix))


def _read_lines(file: Node) -> list[str]:
    with file.open("rb") as stream:
        content = stream.read()
    try:
        return content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise DataError(f"{file} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def _read_lists(data: Node, lists: dict[str, Node]) -> Catalogue:
    index = _Index(data, subfolders(data))
    catalogue = {}
    for split, file in lists.items():
        lines = enumerate(map(str.strip, _read_lines(file)), start=1)
        folders = [index.find(name, f"{file}, line {number}") for number, name in lines if name]
        catalogue[split] = read_classes(folders)
    return catalogue


def _read_tables(images: Node, tables: dict[str, Node]) -> Catalogue:
    index = _Index(images, entries(images))
    listed: dict[Node, str] = {}
    first_use: dict[str, tuple[str, Node]] = {}
    catalogue: dict[str, dict[str, ImageFiles]] = {split: {} for split in tables}
    for split, table in tables.items():
        for where, filename, label in _read_rows(table):
            spelling, first_table = first_use.setdefault(_fold(label), (label, table))
            if spelling != label:
                raise DataError(
                    f"{where}: labels {label!r} and {spelling!r} differ only in letter case or "
                    "typography. Spell them alike if they are one class, or rename one."
                )
            if first_table != table:
                raise class_in_two_splits(label, first_table, table)
            file = index.find(filename, where)
            if listed.setdefault(file, where) != where:
                raise DataError(
                    f"{where}: {filename!r} is already listed ({listed[file]}). Delete one line."
                )
            catalogue[split].setdefault(label, ImageFiles([])).files.append(file)
    return catalogue


def _read_rows(table: Node) -> Iterator[tuple[str, str, str]]:
    """Each row below the header, as its place, file name and label."""
    lines = _read_lines(table)
    header_line, separator, header = _find_header(table, lines)
    for number, line in enumerate(lines[header_line:], start=header_line + 1):
        where = f"{table}, line {number}"
        cells = _cells(line, separator)
        if not any(cells):
            continue
        row = dict(zip(header, cells, strict=False))
        filename, label = (row.get(column) for column in COLUMNS)
        if not filename or not label or any(cells[len(header) :]):
            raise DataError(
                f"{where}: {line!r} does not give one file name and one label, separated by "
                f"{separator!r} as in the header. Correct or delete the line."
            )
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise DataError(f"{where}: label {label!r} holds a control character. Delete it.")
        yield where, filename, unicodedata.normalize("NFC", label)


def _find_header(table: Node, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, start=1):
        for separator in SEPARATORS:
            header = _cells(line.lower(), separator)
            if all(header.count(column) == 1 for column in COLUMNS):
                return number, separator, header
    raise DataError(
        f"{table} has no header. Save it as UTF-8 with the line 'filename,label' above the rows."
    )


def _cells(line: str, separator: str) -> list[str]:
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in row]
