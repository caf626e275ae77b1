"""Writing a file so that a crash or a full disk leaves the previous one whole."""

import json
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor


@contextmanager
def atomic_write(path: Path, replace: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once the block has finished."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not replace and os.path.lexists(path):
            raise FileExistsError(f"{path} exists. Move it, or choose another name.")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class TensorFile(NamedTuple):
    """A kind of safetensors file, with a JSON header that has a version and a checksum."""

    key: str  # of the header, in the file's metadata
    writer: str
    version: int
    checked_since: int = 1

    def write(
        self, path: Path, header: dict[str, Any], state: Mapping[str, Any], replace: bool = True
    ) -> None:
        import safetensors.torch

        tensors = {
            k: v.cpu().contiguous().clone() for k, v in state.items() if isinstance(v, Tensor)
        }
        header = {"format_version": self.version, **header, "checksum": _checksum(tensors)}
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, replace) as file:
            file.write(safetensors.torch.save(tensors, {self.key: json.dumps(header)}))

    def read(self, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        from safetensors import SafetensorError, safe_open

        if path.is_dir():
            raise ValueError(f"{path} is a folder, not a file from {self.writer}.")
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[self.key])
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            version = header["format_version"]
        except (SafetensorError, KeyError, json.JSONDecodeError) as error:
            raise ValueError(
                f"{path} is damaged, or was not written by {self.writer}: {error}"
            ) from None
        if version > self.version:
            raise ValueError(f"{path} has format {version}. Upgrade mate_plugin.")
        if version >= self.checked_since and header.get("checksum") != _checksum(tensors):
            raise ValueError(f"{path} is damaged: it fails its checksum. Restore it from a copy.")
        return header, tensors


def _checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
