"""Few-shot image data sets, read from the forms in which people hold them."""

from .errors import DataError
from .load import Split, load_split

__all__ = ["DataError", "Split", "load_split"]
