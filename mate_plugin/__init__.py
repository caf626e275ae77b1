"""Add MATE, the model-aware task embedding, to a few-shot backbone."""

from . import heads
from .dual import DualBatchNorm
from .embedding import MATEEmbedder
from .film import FiLMInjector
from .model import Episode, MATEModel
from .task import Task
from .wrap import load_adapter, wrap_backbone

__all__ = [
    "DualBatchNorm",
    "Episode",
    "FiLMInjector",
    "MATEEmbedder",
    "MATEModel",
    "Task",
    "heads",
    "load_adapter",
    "wrap_backbone",
]
