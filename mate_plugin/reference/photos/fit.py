"""`mate-plugin fit`."""

import math
import os
import sys
import tempfile
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from ... import FewShotClassifier
from ..._torch.precision import has_fast_bfloat16
from ...svm import check_size
from ..data import DataError, Preprocess
from ..data.catalogue import split_called
from ..data.folders import class_level, has_images_below, read_classes
from ..data.pixels import levels_of
from ..trained import DEFAULT_BACKBONE, backbone_called
from ..training.world import pick_device
from ..zoo import Blueprint
from .model import PhotoModel, require_free


def labelled_photos(folder: str | PathLike[str]) -> tuple[list[Path], list[str]]:
    """Every image in a folder that has a subfolder for each class, and each image's class.

    Raises:
        DataError: There are fewer than two classes, a class is empty, or an image is in none.
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise DataError(f"There is no folder {folder}.")
    subfolders = class_level(folder)
    if len(subfolders) < 2 or all(split_called(one.name) for one in subfolders):
        raise DataError(
            f"{folder} needs a subfolder for each of two or more classes, and has "
            f"{[one.name for one in subfolders]}. Pass the folder that holds the classes."
        )
    for hidden in folder.glob(".*"):
        if hidden.is_dir() and has_images_below(hidden, depth=0):
            print(f"{hidden} is hidden, so it is not a class.", file=sys.stderr)
    classes = read_classes(subfolders)
    pairs = [(Path(str(file)), name) for name, images in classes.items() for file in images.files]
    return [file for file, _ in pairs], [name for _, name in pairs]


def fit(
    photos: Path,
    out: Path,
    backbone: str = DEFAULT_BACKBONE,
    image_size: int | None = None,
    steps: int | None = None,
    device: str | None = None,
) -> None:
    _require_writable(out, photos)
    files, labels = labelled_photos(photos)
    check_size(len(files), len(set(labels)))
    print(
        f"Fitting {backbone} to {len(files)} photos in {len(set(labels))} classes", file=sys.stderr
    )
    model, preprocess, blueprint = backbone_to_fit(backbone, image_size, pick_device(device))
    preprocess = replace(preprocess, levels=levels_of(files))
    images = preprocess.read(files)
    classifier = FewShotClassifier(model, steps=steps, progress=True).fit(images, labels)
    PhotoModel(classifier, blueprint, preprocess).save(out)
    print(f"Saved in {out}.", _estimate(*classifier.held_out_, len(files)), sep="\n")


def backbone_to_fit(
    name: str, size: int | None, device: torch.device
) -> tuple[nn.Module, Preprocess, Blueprint]:
    """On a CPU, fused attention's backward pass takes three times as long as plain products."""
    model, preprocess, blueprint = backbone_called(name, size)
    is_faster = device.type == "cpu" and has_fast_bfloat16(device) and (preprocess.size or 0) <= 256
    if is_faster and blueprint.library == "transformers":
        cast(Any, model).set_attn_implementation("eager")
    return model.to(device).to(memory_format=torch.channels_last), preprocess, blueprint


def _require_writable(out: Path, photos: Path) -> None:
    """Now, and not after minutes of fitting."""
    require_free(out)
    if out.resolve().is_relative_to(photos.resolve()):
        raise ValueError(f"{out} would be read as a class. Put --out outside the photos.")
    nearest = next(folder for folder in (out, *out.absolute().parents) if os.path.lexists(folder))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ValueError(f"{out} cannot be written: {error.strerror}.") from None


def _estimate(right: int, tried: int, photos: int) -> str:
    if not tried:
        return "With one photo of each class, none can be held out to estimate the accuracy."
    z = 1.96  # Wilson's interval, which holds for few photos
    middle = (right + z**2 / 2) / (tried + z**2)
    half = z * math.sqrt(right * (tried - right) / tried + z**2 / 4) / (tried + z**2)
    untried = f" {photos - tried} classes have one photo, and were not tried." * (tried < photos)
    return (
        f"Estimated accuracy: {right / tried:.0%} (95% interval {max(0, middle - half):.0%} to "
        f"{middle + half:.0%}), from {tried} photos held out in turn, before refinement.{untried}\n"
        "Refinement usually adds to that. Expect less if your photos are near-copies of each other."
    )
