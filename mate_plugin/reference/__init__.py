"""The reference models, data and trainer behind the `mate-plugin` command."""

from .backbones import Conv4, ResNet12
from .data import Batch, DataError, Episodes, Preprocess, Split, load_split
from .photos import labelled_photos, load_classifier
from .scoring import interval
from .trained import Run, load_backbone, load_run

__all__ = [
    "Batch",
    "Conv4",
    "DataError",
    "Episodes",
    "Preprocess",
    "ResNet12",
    "Run",
    "Split",
    "interval",
    "labelled_photos",
    "load_backbone",
    "load_classifier",
    "load_run",
    "load_split",
]
