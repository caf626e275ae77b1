"""`mate-plugin predict`."""

import csv
import io
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data import DataError
from ..data.folders import images_in
from ..data.pixels import read_rgb
from ..training.world import pick_device
from .model import PhotoModel

_STARTS_A_FORMULA = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_BATCH = {"cpu": 8, "other": 64}


def predict(model: Path, photos: list[Path], device: str | None = None) -> None:
    where = pick_device(device)
    write_predictions(
        PhotoModel.load(model, where), photos, _BATCH.get(where.type, _BATCH["other"])
    )


def write_predictions(model: PhotoModel, photos: list[Path], batch_size: int) -> None:
    """CSV on stdout, a batch at a time. What cannot be read is named on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may be in no encoding
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    print("path,label,probability")
    classes, failures, files = model.classifier.classes_, 0, _files(photos)

    def read(file: Path | DataError) -> np.ndarray | DataError:
        if isinstance(file, DataError):
            return file
        try:
            return read_rgb(
                file, model.preprocess.side, lambda: model.preprocess.levels_for([file])
            )
        except DataError as error:
            return error

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        while batch := list(islice(files, batch_size)):
            good = []
            for file, pixels in zip(batch, pool.map(read, batch), strict=True):
                if isinstance(pixels, DataError):
                    failures += 1
                    print(f"mate-plugin: {pixels}", file=sys.stderr)
                else:
                    good.append((file, pixels))
            if good:
                images = model.preprocess(torch.from_numpy(np.stack([p for _, p in good])))
                for (file, _), row in zip(
                    good, model.classifier.predict_proba(images), strict=True
                ):
                    _write_row(str(file), str(classes[row.argmax()]), row.max())
                sys.stdout.flush()
    if failures:
        raise DataError(f"{failures} of the inputs could not be read. The others were predicted.")


def _files(photos: list[Path]) -> Iterator[Path | DataError]:
    for path in photos:
        empty = True
        for found in images_in(path) if os.path.isdir(path) else [path]:  # noqa: PTH112
            empty = False
            yield found if isinstance(found, DataError) else Path(str(found))
        if empty:
            yield DataError(f"{path} holds no images.")


def _write_row(path: str, label: str, probability: float) -> None:
    """So that a spreadsheet runs no name as a formula, even one that splits at ; or tab."""
    path = "./" * path.lstrip().startswith(_STARTS_A_FORMULA) + path
    label = "'" * label.lstrip().startswith(_STARTS_A_FORMULA) + label
    may_split = any(sign in path + label for sign in ";\t\r")
    quoting: Any = csv.QUOTE_ALL if may_split else csv.QUOTE_MINIMAL
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=quoting)
    writer.writerow([path, label, f"{probability:.4f}"])
