"""Tar and zip archives, read into memory so that nothing is extracted to disk."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from .errors import unreadable
from .tree import Member, Node

ARCHIVE_SUFFIXES = (".tar", ".gz", ".tgz", ".bz2", ".xz", ".zip")
DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError),
    KeyError,  # a link to a missing member
    RuntimeError,  # a password, or an unknown compression
)


def open_archive(file: Node) -> Member:
    """The archive's contents, as a folder."""
    root = Member(Path(str(file)))
    read_members = _zip_members if file.suffix.lower() == ".zip" else _tar_members
    with file.open("rb") as stream:
        try:
            for name, content in read_members(stream):
                member = root
                for part in PurePosixPath(name.lstrip("/")).parts:
                    member = member.members.setdefault(part, Member(member.path / part))
                member.content = content
        except DAMAGE as error:
            raise unreadable(file, "an archive", error) from error
    return root


def _zip_members(stream: BinaryIO) -> Iterator[tuple[str, bytes | None]]:
    with zipfile.ZipFile(stream) as archive:
        for info in archive.infolist():
            yield info.filename, None if info.is_dir() else archive.read(info)


def _tar_members(stream: BinaryIO) -> Iterator[tuple[str, bytes | None]]:
    with tarfile.open(fileobj=stream) as archive:
        for info in archive:
            file = archive.extractfile(info)
            yield info.name, file.read() if file else None
        # tarfile stops quietly at a cut or damaged header. Reading on also verifies the checksum.
        padding = archive.fileobj.read(-1) if archive.fileobj else b""
        if not padding or any(padding):
            raise EOFError("its end marker is missing")
