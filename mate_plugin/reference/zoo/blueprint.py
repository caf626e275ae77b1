"""What it takes to build a backbone again with no network, and to feed it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data import Preprocess


@dataclass(frozen=True)
class Blueprint:
    """All of it is JSON."""

    library: str  # "ours", "timm" or "transformers"
    config: dict[str, Any]  # in the library's own terms
    size: int | None = None  # the side of the images that the weights were trained on
    mean: Sequence[float] = ()  # from 0 to 1
    std: Sequence[float] = ()
    crop: float = 1.0  # the share of a photo's shorter side that its makers keep

    def preprocess(self, size: int, cropping: bool = False) -> Preprocess:
        usual = Preprocess.for_size(size)
        mean, std = (tuple(255 * value for value in values) for values in (self.mean, self.std))
        margin = max(0, round((size / self.crop - size) / 2)) if cropping else 0
        return Preprocess(mean or usual.mean, std or usual.std, usual.padding, size, margin)


@contextmanager
def downloading(name: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # the hub's client has many types of its own
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        cure = "Check the name and the connection to huggingface.co, or pass a local folder."
        is_local = Path(name.removeprefix("local-dir:")).is_dir()
        raise OSError(f"{name} could not be loaded ({cause}). {cure * (not is_local)}") from error
