"""Files and folders, on disk or inside an archive, with system litter left out."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


@dataclass(eq=False)
class Member:
    """A file or folder of an archive, with the part of `Path`'s interface that the readers use."""

    path: Path
    content: bytes | None = None
    members: dict[str, "Member"] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def suffix(self) -> str:
        return self.path.suffix

    def is_dir(self) -> bool:
        return self.content is None

    def iterdir(self) -> Iterator["Member"]:
        return iter(self.members.values())

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BytesIO(self.content or b"")


Node = Path | Member


def is_dangling(node: Node) -> bool:
    return isinstance(node, Path) and not node.exists()


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in JUNK


def entries(folder: Node) -> list[Node]:
    """What `folder` holds, in the order of the names."""
    kept: list[Node] = [entry for entry in folder.iterdir() if not is_junk(entry.name)]
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Node) -> list[Node]:
    return [entry for entry in entries(folder) if entry.is_dir()]


def subfolder(folder: Node, *names: str) -> Node | None:
    """The first folder in `folder` that has one of `names`, in any letter case."""
    named = (entry for entry in entries(folder) if entry.name.lower() in names)
    return next((entry for entry in named if entry.is_dir()), None)


def files(folder: Node, *suffixes: str) -> list[Node]:
    """The files in `folder` that have one of `suffixes`, in any letter case."""
    matching = (entry for entry in entries(folder) if entry.suffix.lower() in suffixes)
    return [entry for entry in matching if not entry.is_dir()]
