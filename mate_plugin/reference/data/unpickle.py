"""Reading a pickle of arrays and plain containers without running code.

A pickle can call only what `ALLOWED` holds. NumPy's own constructors are left out as well,
because they can be made to read raw bytes as object pointers; stand-ins rebuild the arrays.
"""

import pickle
from collections import OrderedDict, defaultdict
from typing import Any, ClassVar

import numpy as np

from .errors import DataError, unreadable
from .tree import Node


def read_pickle(file: Node, *keys: str) -> dict[str, Any]:
    """The dictionary in `file`, with text for keys. It must have all of `keys`."""
    with file.open("rb") as stream:
        try:
            content = RestrictedUnpickler(stream, encoding="bytes").load()
        except _RefusedError as refused:
            raise DataError(
                f"{file} asks for {refused}, which is refused because it could run code. "
                "Save the data as NumPy arrays, lists and dictionaries, or as image folders."
            ) from None
        except Exception as error:  # a damaged pickle can raise nearly any type
            raise unreadable(file, "a pickle", error) from error
    if not isinstance(content, dict):
        raise wrong_content(file, f"it holds a {type(content).__name__}, not a dictionary")
    content = {as_text(key): value for key, value in content.items()}
    for key in keys:
        if key not in content:
            raise wrong_content(file, f"it has no {key!r}, only {sorted(content)}")
    return content


def as_text(value: object) -> str:
    """A key or a name, which Python 2 stored as bytes."""
    return value.decode("latin1") if isinstance(value, bytes) else str(value)


def wrong_content(file: Node, problem: str) -> DataError:
    return DataError(
        f"{file} is not the pickle that its name suggests: {problem}. "
        "Replace it with the data set's own file."
    )


class _RefusedError(Exception):
    pass


class _Dtype:
    """Stands in for `numpy.dtype`, for numbers and text only."""

    def __init__(self, code: str | bytes, *flags: object) -> None:
        self.dtype = np.dtype(as_text(code))
        if self.dtype.kind not in "biufSU":
            raise _RefusedError(f"an array of type {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        byte_order: Any = as_text(state[1])
        self.dtype = self.dtype.newbyteorder(byte_order)


class _Array(np.ndarray):
    """An array that takes its type from a `_Dtype`."""

    def __setstate__(self, state: Any) -> None:
        version, shape, stand_in, is_fortran, content = state
        super().__setstate__((version, shape, stand_in.dtype, is_fortran, content))


def _from_buffer(
    content: bytes, stand_in: _Dtype, shape: tuple[int, ...], order: str, axes: Any = None
) -> np.ndarray:
    flat = np.frombuffer(content, stand_in.dtype)
    return flat.reshape(shape, order="F" if order == "F" else "C").transpose(
        axes or range(len(shape))
    )


ALLOWED: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": None,  # only ever passed to _reconstruct, which ignores it
    "numpy.core.multiarray._reconstruct": lambda *ignored: _Array(0, np.uint8),
    "numpy.core.multiarray.scalar": lambda kind, raw: np.frombuffer(raw, kind.dtype).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": defaultdict,
    "builtins.bytes": bytes,
    "builtins.list": list,
    "builtins.range": range,
    "builtins.xrange": range,
}


class RestrictedUnpickler(pickle.Unpickler):
    allowed: ClassVar[dict[str, Any]] = ALLOWED

    def find_class(self, module: str, name: str) -> Any:
        known_as = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if f"{known_as}.{name}" not in self.allowed:
            raise _RefusedError(f"{module}.{name}")
        return self.allowed[f"{known_as}.{name}"]
