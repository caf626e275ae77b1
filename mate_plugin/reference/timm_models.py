"""Backbones by timm's names."""

from dataclasses import replace
from typing import Any

from torch import nn

from .data import Preprocess

PREFIX = "timm/"


def own_size(backbone: str) -> int:
    """The side of the images that the model was trained on."""
    return _config(backbone).input_size[-1]


def create(backbone: str, size: int, download: bool) -> nn.Module:
    """The model without its classifier, and with its pretrained weights if `download`."""
    import timm

    name = backbone.removeprefix(PREFIX)
    sized = {"img_size": size} if _config(backbone).fixed_input_size else {}
    if not download:
        return timm.create_model(name, num_classes=0, **sized)
    try:
        return timm.create_model(name, pretrained=True, num_classes=0, **sized)
    except Exception as error:  # the hub's client has many types of its own
        raise OSError(
            f"The weights of {name} could not be loaded ({str(error).splitlines()[0]}). Check the "
            "connection to huggingface.co, or pass a checkpoint with --init."
        ) from error


def with_own_colours(backbone: str, preprocess: Preprocess) -> Preprocess:
    config = _config(backbone)
    mean, std = (tuple(255 * value for value in values) for values in (config.mean, config.std))
    return replace(preprocess, mean=mean, std=std)


def _config(backbone: str) -> Any:
    import timm

    name = backbone.removeprefix(PREFIX)
    if not timm.is_model(name):
        raise ValueError(f"timm has no model {name!r}. timm.list_models() lists them.")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        known = ", ".join(timm.list_pretrained(name.partition(".")[0] + ".*"))
        raise ValueError(f"timm has no weights {name!r}. Choose from: {known}.") from None
