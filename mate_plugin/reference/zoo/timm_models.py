"""Backbones by timm's names, or saved by timm."""

from typing import Any

from torch import nn

from .blueprint import Blueprint, downloading

PREFIX = "timm/"


def describe(name: str) -> Blueprint:
    name = name.removeprefix(PREFIX)
    return _blueprint(name, {}, _registered(name).to_dict())


def describe_saved(config: dict[str, Any]) -> Blueprint:
    """From the config.json that timm writes."""
    name, own = config["architecture"], config.get("pretrained_cfg", config)
    return _blueprint(name, config.get("model_args") or {}, _registered(name).to_dict() | own)


def create(blueprint: Blueprint, size: int, weights: str | None) -> nn.Module:
    """The model without its classifier."""
    import timm

    name, options = blueprint.config["name"], blueprint.config["options"] | {"num_classes": 0}
    options |= {"img_size": size} if _registered(name).fixed_input_size else {}
    # Named here, so that a stored blueprint cannot name a file to load.
    no_files = dict.fromkeys(("checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"))
    if not weights:
        return timm.create_model(name, pretrained=False, **options | no_files)
    with downloading(weights):
        return timm.create_model(
            weights.removeprefix(PREFIX), pretrained=True, **options | no_files
        )


def _blueprint(name: str, options: dict[str, Any], own: dict[str, Any]) -> Blueprint:
    if options.get("in_chans", own["input_size"][0]) != 3:
        raise ValueError(f"This {name} is not a model of RGB images. Choose another backbone.")
    config, size = {"name": name, "options": options}, own["input_size"][-1]
    return Blueprint("timm", config, size, [*own["mean"]], [*own["std"]], own["crop_pct"] or 1.0)


def _registered(name: str) -> Any:
    import timm

    if not timm.is_model(name):
        raise ValueError(
            f"timm has no model {name!r}. A backbone is conv4, resnet12, a name from "
            "timm.list_models(), a Hugging Face name such as facebook/dinov2-small, or a folder."
        )
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        known = ", ".join(timm.list_pretrained(name.partition(".")[0] + ".*"))
        raise ValueError(f"timm has no weights {name!r}. Choose from: {known}.") from None
