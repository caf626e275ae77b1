"""Backbones by name: ours, timm's, and those on the Hugging Face hub or in a local folder."""

import json
from pathlib import Path

import torch
from torch import nn

from ..backbones import Conv4, ResNet12
from ..memory import is_out_of_memory
from . import timm_models, transformers_models
from .blueprint import Blueprint, downloading

__all__ = ["OURS", "Blueprint", "build", "describe", "is_a_repository"]

OURS = ("conv4", "resnet12")


def is_a_repository(name: str) -> bool:
    """A name on the hub, or a folder with the same files. Either stands for its weights too."""
    is_registered = name in OURS or name.startswith(timm_models.PREFIX)
    return not is_registered and ("/" in name or Path(name, "config.json").exists())


def describe(name: str) -> Blueprint:
    if name in OURS:
        return Blueprint("ours", {"name": name})
    if not is_a_repository(name):
        return timm_models.describe(name)
    config = _config_of(name)
    if "architecture" in config:
        return timm_models.describe_saved(config)
    return transformers_models.describe(name)


def build(blueprint: Blueprint, size: int, weights: str | None = None) -> nn.Module:
    """A module from images to features, in eval mode. `weights` is the name that was described."""
    if blueprint.library == "ours":
        if size < 16:
            raise ValueError(
                f"{blueprint.config['name']} needs 16 px or more, not {size}. Pass a larger "
                "--image-size."
            )
        if blueprint.config["name"] == "conv4":
            return Conv4().eval()
        options = {key: value for key, value in blueprint.config.items() if key != "name"}
        return ResNet12(2 if size <= 32 else 5, **options).eval()
    if blueprint.library == "timm":
        source = "local-dir:" if Path(weights or "").is_dir() else "hf-hub:"
        weights = source + weights if weights and is_a_repository(weights) else weights
    library = timm_models if blueprint.library == "timm" else transformers_models
    try:
        backbone = library.create(blueprint, size, weights).eval()
        with torch.no_grad():
            backbone(torch.zeros(1, 3, size, size))
    except (RuntimeError, AssertionError, ValueError, ArithmeticError) as error:
        if is_out_of_memory(error) or size == blueprint.size:
            raise
        raise ValueError(
            f"The backbone cannot take images of {size} px ({error}). Pass --image-size "
            f"{blueprint.size}."
        ) from error
    return backbone


def _config_of(name: str) -> dict:
    path = Path(name, "config.json")
    if not Path(name).is_dir():
        if name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).exists():
            raise ValueError(f"There is no folder {name}.")
        from huggingface_hub import hf_hub_download

        with downloading(name):
            path = Path(hf_hub_download(name, path.name))
    elif not path.exists():
        raise ValueError(f"{name} is neither a run nor a saved model: it has no config.json.")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
