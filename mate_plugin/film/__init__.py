"""FiLM after the norm layers of a backbone that stays unmodified."""

from .injector import FiLMInjector

__all__ = ["FiLMInjector"]
