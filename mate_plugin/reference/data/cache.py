"""Decoded arrays on disk, served for as long as the files they came from are unchanged."""

import hashlib
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...files import atomic_write
from .tree import Node, is_junk

VERSION = 2  # raise it when the same files would decode to other arrays

Arrays = dict[str, np.ndarray]


def cache_folder() -> Path:
    if chosen := os.environ.get("MATE_PLUGIN_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "mate_plugin"


class Cache:
    """The entries of one data set. A stale entry is overwritten, so edits do not fill the disk."""

    def __init__(self, sources: list[Node]) -> None:
        paths = [str(source) for source in sources]
        self.prefix = _digest(paths)[:16]
        self.stamp = _digest([VERSION, *(list(_describe(path)) for path in paths)])

    def get(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        file = cache_folder() / "decoded" / f"{self.prefix}-{name}.npz"
        with (
            suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile),
            file.open("rb") as stream,
            np.load(stream, allow_pickle=False) as stored,
        ):
            if stored["stamp"].item() == self.stamp:
                return {key: stored[key] for key in stored.files if key != "stamp"}
        arrays = compute()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(file) as output:
                np.savez(output, stamp=self.stamp, **arrays)  # type: ignore[arg-type]
        except OSError as error:
            warnings.warn(
                f"Cannot write to {file.parent} ({error.strerror}), so the images will be decoded "
                "again next time. Set MATE_PLUGIN_CACHE to a folder that can be written.",
                stacklevel=1,
            )
        return arrays


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _describe(path: str, above: frozenset[str] = frozenset()) -> Iterator[object]:
    """The name of everything under `path`, and the size and times of each file."""
    yield path
    if not os.path.isdir(path):  # noqa: PTH112 (pathlib doubles the time of a cached load)
        with suppress(FileNotFoundError):  # a dangling link is for the decoder to report
            status = os.stat(path)  # noqa: PTH116
            yield status.st_size, status.st_mtime_ns, status.st_ctime_ns
    elif (real := os.path.realpath(path)) not in above:  # so is a link that loops
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if not is_junk(entry.name):
                yield from _describe(entry.path, above | {real})
