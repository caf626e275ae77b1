"""Image models of the transformers library. No code that comes with a model is ever run."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from .blueprint import Blueprint, downloading


def describe(name: str) -> Blueprint:
    import transformers

    with downloading(name), _quietly():
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = getattr(config, "vision_config", config)
    if not hasattr(config, "num_channels"):
        raise ValueError(f"{name} is not an image model: its type is {config.model_type}.")
    with downloading(name), _quietly():
        own = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    resized = _side(own.size)
    size = _side(own.crop_size) if getattr(own, "do_center_crop", False) else resized
    crop = (getattr(own, "crop_pct", None) if size < 384 else None) or size / resized
    mean, std = (own.image_mean, own.image_std) if own.do_normalize else ([0] * 3, [1] * 3)
    settings = json.loads(config.to_json_string(use_diff=False))
    return Blueprint("transformers", _public(settings), size, [*mean], [*std], crop)


def create(blueprint: Blueprint, size: int, weights: str | None) -> nn.Module:
    """The library's own class, with hooks that make it return one vector for each image."""
    import transformers

    settings = _public(blueprint.config) | (
        {"mask_ratio": 0} if "mask_ratio" in blueprint.config else {}
    )
    config = transformers.AutoConfig.for_model(**settings)
    how = {"trust_remote_code": False, "dtype": "float32"}
    kind = transformers.MODEL_MAPPING[type(config)]
    kind = kind[0] if isinstance(kind, tuple) else kind
    # A classifier's checkpoint has no weights for the dense pooler, which would stay random.
    if (
        "add_pooling_layer" in inspect.signature(kind).parameters
        and "swin" not in config.model_type
    ):
        how["add_pooling_layer"] = False
    if weights:
        with downloading(weights), _quietly():
            model, found = transformers.AutoModel.from_pretrained(
                weights, config=config, output_loading_info=True, **how
            )
        if missing := sorted(found["missing_keys"]):
            raise OSError(f"{weights} has no weights for {len(missing)} keys, first {missing[0]}.")
    else:
        model = transformers.AutoModel.from_config(config, **how)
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
