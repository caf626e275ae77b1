"""Checkpoints from before torch 1.6, such as MetaOptNet's, read without running code.

torch 2.16 opens these only by running their code. A file is five pickles (three of header, the
contents, and the order of the storages), and then each storage's length and bytes.
"""

import io
import struct
from collections import OrderedDict
from typing import Any, ClassVar, NamedTuple

import torch

from ..data.unpickle import RestrictedUnpickler

_MAGIC = 0x1950A86A20F9469CFC6C
_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _View(NamedTuple):
    """Stands in for a tensor while the pickle runs, so that it can reach none of torch."""

    key: str
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _Unpickler(RestrictedUnpickler):
    allowed: ClassVar[dict[str, Any]] = {
        "collections.OrderedDict": OrderedDict,
        "torch._utils._rebuild_tensor_v2": lambda *parts: _View(*parts[:4]),
        "torch._utils._rebuild_parameter": lambda view, *ignored: view,
        **{f"{module}.{name}": name for module in ("torch", "torch.cuda") for name in _TYPES},
    }

    def __init__(self, data: io.BytesIO, types: dict[str, torch.dtype]) -> None:
        super().__init__(data, encoding="utf-8")
        self.types = types

    def persistent_load(self, storage: Any) -> str:
        _, name, key, _, _, view = storage
        if view is not None:
            raise ValueError("A storage is a view of another.")
        self.types[key] = _TYPES[name]
        return key


def read_old_format(data: io.BytesIO) -> Any:
    """What `torch.load` would give, on the CPU. A damaged file can raise nearly any type."""
    types: dict[str, torch.dtype] = {}
    magic, _, _, contents, keys = (_Unpickler(data, types).load() for _ in range(5))
    if magic != _MAGIC:
        raise ValueError("This is not a file of torch's.")
    return _with_tensors(contents, {key: _read_storage(data, types[key]) for key in keys})


def _read_storage(data: io.BytesIO, dtype: torch.dtype) -> torch.Tensor:
    size = struct.unpack("<Q", data.read(8))[0] * dtype.itemsize
    raw = bytearray(data.read(size))
    if len(raw) != size:
        raise EOFError
    return torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)


def _with_tensors(part: Any, storages: dict[str, torch.Tensor]) -> Any:
    if isinstance(part, _View):
        return storages[part.key].as_strided(part.shape, part.stride, part.offset)
    if isinstance(part, dict):
        return {key: _with_tensors(value, storages) for key, value in part.items()}
    if isinstance(part, list | tuple):
        return type(part)(_with_tensors(value, storages) for value in part)
    return part
