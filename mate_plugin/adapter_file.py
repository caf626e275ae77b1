"""The adapter's file: safetensors, with a JSON header under the metadata key "mate_plugin"."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .adapter import Adapter
from .files import atomic_write

FORMAT_VERSION = 1
_SAMPLE = "backbone_sample."
_SAMPLE_SIZE = 16


def save(path: Path, adapter: Adapter, backbone: nn.Module) -> None:
    import safetensors.torch

    options = {name: value for name, value in adapter.options.items() if _is_data(value)}
    header = {
        "format_version": FORMAT_VERSION,
        "options": options,
        "options_in_code": sorted(adapter.options.keys() - options.keys()),
        "structure": _structure(adapter),
    }
    tensors = {key: value.contiguous() for key, value in adapter.state_dict().items()}
    data = safetensors.torch.save(tensors | _sample(backbone), {"mate_plugin": json.dumps(header)})
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(data)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["mate_plugin"])
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is damaged, or was not written by save_adapter: {error}"
        ) from None
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {header['format_version']}. Upgrade mate_plugin.")
    return header, tensors


def restore(
    adapter: Adapter,
    backbone: nn.Module,
    header: dict[str, Any],
    tensors: dict[str, Tensor],
    check_weights: bool,
) -> None:
    """Load `tensors` into `adapter`, if it sits on the backbone that they were trained on."""
    saved, found = header["structure"], _structure(adapter)
    _refuse(
        "a different architecture",
        [
            f"{name}: saved {saved.get(name, 'absent')}, here {found.get(name, 'absent')}"
            for name in saved | found
            if saved.get(name) != found.get(name)
        ],
    )
    if check_weights:
        _refuse(
            "other weights. Load the backbone's checkpoint first, or pass check_weights=False",
            [
                key.removeprefix(_SAMPLE)
                for key, sample in _sample(backbone).items()
                if key in tensors and not _close(sample, tensors[key])
            ],
        )
    adapter.load_state_dict({k: v for k, v in tensors.items() if not k.startswith(_SAMPLE)})


def _refuse(cause: str, differences: list[str]) -> None:
    if differences:
        shown = "\n  ".join(differences[:8])
        raise ValueError(
            f"The adapter was trained on a backbone with {cause}. "
            f"{len(differences)} differences, first:\n  {shown}"
        )


def _structure(adapter: Adapter) -> dict[str, str]:
    sites = adapter.film.sites if adapter.film else []
    layers = {f"layer {site.path}": f"{site.channels} channels" for site in sites}
    return {"features": str(adapter.interface.feature_dim)} | layers


def _sample(backbone: nn.Module) -> dict[str, Tensor]:
    """A few evenly spaced entries of each tensor: unlike a hash, they survive a change of dtype."""
    return {
        _SAMPLE + key: value.flatten()[:: 1 + value.numel() // _SAMPLE_SIZE].float().cpu().clone()
        for key, value in backbone.state_dict().items()
        if isinstance(value, Tensor) and value.is_floating_point()
    }


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-2, atol=1e-6)


def _is_data(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True
