"""Few-shot image data sets, read from the forms in which people hold them, and their episodes."""

from .episodes import Batch, Episodes
from .errors import DataError
from .load import Split, load_split
from .preprocess import Preprocess

__all__ = ["Batch", "DataError", "Episodes", "Preprocess", "Split", "load_split"]
