"""Add MATE, the model-aware task embedding, to a few-shot backbone."""

from . import heads
from .classifier import FewShotClassifier
from .embedding import MATEEmbedder
from .film import DualBatchNorm, FiLMInjector, FiLMValues
from .model import MATEModel
from .task import Episode, Task
from .wrap import load_adapter, wrap_backbone

__all__ = [
    "DualBatchNorm",
    "Episode",
    "FewShotClassifier",
    "FiLMInjector",
    "FiLMValues",
    "MATEEmbedder",
    "MATEModel",
    "Task",
    "heads",
    "load_adapter",
    "wrap_backbone",
]
