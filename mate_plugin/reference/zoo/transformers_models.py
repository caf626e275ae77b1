"""Image models of the transformers library. No code that comes with a model is ever run."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .blueprint import Blueprint, downloading


def describe(name: str) -> Blueprint:
    """The preprocessing is read off what the model's own processor makes of plain colours."""
    import transformers
    from PIL import Image

    with downloading(name), _quietly():
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = getattr(config, "vision_config", config)
    if getattr(config, "num_channels", None) != 3:
        raise ValueError(f"{name} is not a model of RGB images: its type is {config.model_type}.")
    if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
        raise ValueError(
            f"{name} does not say how to preprocess images. Add that with "
            "AutoImageProcessor.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    with downloading(name), _quietly():
        own = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        colours = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
        pixels = own(colours, return_tensors="pt").pixel_values
    size = pixels.shape[-1]
    black, white, red = pixels[:, :, size // 2, size // 2].double()
    if not red.allclose(torch.cat([white[:1], black[1:]]), atol=1e-4):
        raise ValueError(f"{name} does not take its colours as RGB. Choose another backbone.")
    mean, std = ((x / (white - black)).round(decimals=5).tolist() for x in (-black, 1))
    crop = (getattr(own, "crop_pct", None) if size < 384 else None) or size / _side(own.size)
    settings = json.loads(config.to_json_string(use_diff=False))
    return Blueprint("transformers", _public(settings), size, mean, std, crop)


def create(blueprint: Blueprint, size: int, weights: str | None) -> nn.Module:
    """The library's own class, with hooks that make it return one vector for each image."""
    import transformers

    settings = _public(blueprint.config) | (
        {"mask_ratio": 0.0} if "mask_ratio" in blueprint.config else {}
    )
    config = transformers.AutoConfig.for_model(**settings)
    how = {"trust_remote_code": False, "dtype": "float32"}
    missing: list[str] = []
    if weights:
        with downloading(weights), _quietly():
            model, found = transformers.AutoModel.from_pretrained(
                weights, config=config, output_loading_info=True, **how
            )
        missing = sorted(found["missing_keys"])
    else:
        model = transformers.AutoModel.from_config(config, **how)
    if hasattr(getattr(model, "pooler", None), "dense"):  # ViT's, which most checkpoints leave out
        model.pooler = None
    if missing := [key for key in missing if key in model.state_dict()]:
        raise OSError(f"{weights} has no weights for {len(missing)} keys, first {missing[0]}.")
    can_resize = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    if can_resize and size != blueprint.size:
        model.register_forward_pre_hook(_at_any_size, with_kwargs=True)
    model.register_forward_hook(_features)
    return model


def _at_any_size(model: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    return args, kwargs | {"interpolate_pos_encoding": True}


def _features(model: nn.Module, args: tuple, output: Any) -> Tensor:
    """The pooled output, or else the class token, or the mean of a feature map."""
    if (pooled := getattr(output, "pooler_output", None)) is not None:
        return pooled.flatten(1)
    hidden = output.last_hidden_state
    if hidden.ndim == 4:
        return hidden.mean((2, 3))
    has_class_token = hasattr(getattr(model, "embeddings", None), "cls_token")
    return hidden[:, 0] if has_class_token else hidden.mean(1)


def _side(size: Any) -> int:
    return size.get("shortest_edge") or size["height"]


def _public(settings: dict[str, Any]) -> dict[str, Any]:
    """Without class names, and without the keys through which a config can ask for code."""
    unwanted = ("auto_map", "id2label", "label2id", "quantization_config")
    return {
        key: _public(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in unwanted and not key.startswith("_") and not key.endswith("_implementation")
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """The library reports a classifier's unused weights at length."""
    from transformers import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
