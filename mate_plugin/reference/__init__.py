"""The reference models, data and trainer behind the `mate-plugin` command."""

from .backbones import Conv4, ResNet12
from .data import Batch, DataError, Episodes, Preprocess, Split, load_split
from .scoring import interval

__all__ = [
    "Batch",
    "Conv4",
    "DataError",
    "Episodes",
    "Preprocess",
    "ResNet12",
    "Split",
    "interval",
    "load_split",
]
