"""FiLM and the dual norm, on a backbone that stays unmodified."""

from .dual import DualBatchNorm
from .injector import FiLMInjector
from .values import FiLMValues

__all__ = ["DualBatchNorm", "FiLMInjector", "FiLMValues"]
