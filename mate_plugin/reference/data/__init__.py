"""Few-shot image data sets, read from the forms in which people hold them."""

from mate_plugin.reference.data.errors import DataError
from mate_plugin.reference.data.load import Split, load_split

__all__ = ["DataError", "Split", "load_split"]
