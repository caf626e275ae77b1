"""What wrapping adds to a backbone."""

from .adapter import Adapter, Options
from .interface import Interface

__all__ = ["Adapter", "Interface", "Options"]
