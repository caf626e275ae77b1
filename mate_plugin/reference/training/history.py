"""Which classes a checkpoint's weights were trained on, in its own run and in those before it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data import DataError
from ..data.prints import ClassPrints
from . import checkpoints
from .folder import RunFolder
from .splits import checksum, load_splits

UNKNOWN = (
    "{} does not record what it was trained on, and its data has moved or changed. So we cannot "
    "check that the classes scored are new to it."
)


def trained_on(
    path: Path, contents: dict[str, Any], moved_to: Sequence[str] | None = None
) -> ClassPrints | None:
    """Empty for weights from elsewhere, and None for ours if it cannot be found out."""
    if "trained_on" in contents:
        return ClassPrints.from_stored(contents["trained_on"])
    if "format_version" not in contents:
        return ClassPrints()
    for data in (None, moved_to) if moved_to else (None,):
        with suppress(ValueError, OSError):
            return _from_format_1(path, data)
    return None


def _from_format_1(path: Path, data: Sequence[str] | None) -> ClassPrints:
    """Format 1 has only a checksum, so the data itself must still be there."""
    folder = RunFolder(path.parent)
    (settings, stages), prints = folder.plan(), ClassPrints()
    if stages[0].steps or not path.name.startswith("baseline"):
        train, val = (load_splits(settings, split, data) for split in ("train", "val"))
        if checksum([*train, *val]) != folder.data_checksum():
            raise ValueError("The data has changed.")
        prints = ClassPrints.of(train)
    if settings.init and (source := starting_checkpoint(settings.init)).exists():
        prints |= trained_on(source, checkpoints.load(source), data) or ClassPrints()
    return prints


def starting_checkpoint(init: str) -> Path:
    return RunFolder(init).checkpoint("baseline", "best") if Path(init).is_dir() else Path(init)


def refuse_trained(scored: ClassPrints, trained: ClassPrints, split: str, who: str) -> None:
    if shared := scored.also_in(trained):
        names = ", ".join(map(repr, shared[:8])) + ", …" * (len(shared) > 8)
        raise DataError(
            f"{len(shared)} of the {len(scored.classes)} {split} classes have images that {who}, "
            f"so a score on them would be too high: {names}. Keep them out of that split. If the "
            "classes are not in train/, val/ and test/ folders, renaming, adding or removing one "
            "divides them all anew: undo that, or make those folders."
        )
