"""The error for data that cannot be used."""

from .tree import Node


class DataError(ValueError):
    """A data set cannot be read. The message names the file or class, and the cure.

    `load_split` and `Episodes` raise it.
    """


def unreadable(file: Node, kind: str, cause: Exception) -> DataError:
    """Explain why a downloaded `file` did not parse as `kind`."""
    with file.open("rb") as stream:
        is_web_page = stream.read(256).lstrip().startswith(b"<")
    if is_web_page:
        return DataError(
            f"{file} is a web page, not {kind}: a failed download left it. Download it again."
        )
    brief = str(cause).partition(":\n")[0]
    return DataError(f"{file} is cut short or is not {kind} ({brief}). Download or copy it again.")
