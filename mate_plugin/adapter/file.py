"""The adapter's file: safetensors, with a JSON header under the metadata key "mate_plugin"."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..files import TensorFile
from .adapter import Adapter, bit_sums, floating_state

FILE = TensorFile("mate_plugin", "save_adapter", version=2, checked_since=2)
NAME_IN_A_FOLDER = "mate_adapter.safetensors"
_SAMPLE, _BACKBONE = "backbone_sample.", "backbone."


def save(path: Path, adapter: Adapter, backbone: nn.Module, with_backbone: bool | None) -> None:
    tensors = adapter.state_dict() | {_SAMPLE + k: v for k, v in _sample(backbone).items()}
    if with_backbone is None:
        with_backbone = bit_sums(backbone) != adapter.wrapped_weights
    if with_backbone:
        tensors |= backbone.state_dict(prefix=_BACKBONE)
    options, in_code = adapter.options.as_data()
    header = {"options": options, "options_in_code": in_code, "structure": _structure(adapter)}
    FILE.write(path, header, tensors)


def restore(
    adapter: Adapter,
    backbone: nn.Module,
    header: dict[str, Any],
    tensors: dict[str, Tensor],
    check_weights: bool,
) -> None:
    """Load `tensors` into `adapter`, on the backbone that they were trained with."""
    saved, found = header["structure"], _structure(adapter)
    weights, sample = (_under(prefix, tensors) for prefix in (_BACKBONE, _SAMPLE))
    if weights := weights if check_weights else {}:
        own = {k: v for k, v in backbone.state_dict().items() if isinstance(v, Tensor)}
        saved, found = (
            s | {k: list(v.shape) for k, v in w.items()}
            for s, w in ((saved, weights), (found, own))
        )
    _refuse(
        "a different architecture",
        [
            f"{name}: saved {saved.get(name, 'absent')}, here {found.get(name, 'absent')}"
            for name in saved | found
            if saved.get(name) != found.get(name)
        ],
    )
    if weights:
        backbone.load_state_dict(_updated(backbone.state_dict(), weights))
        adapter.wrapped_weights = {}  # so that saving again keeps them
    elif check_weights:
        _refuse(
            "other weights. Load the backbone's checkpoint first, or pass check_weights=False",
            [k for k, v in _sample(backbone).items() if k in sample and not _close(v, sample[k])],
        )
    own = {k: v for k, v in tensors.items() if not k.startswith((_SAMPLE, _BACKBONE))}
    adapter.fill_in(own, "")
    adapter.load_state_dict(own)


def _sample(backbone: nn.Module) -> dict[str, Tensor]:
    """16 evenly spaced entries of each tensor: unlike a hash, they survive a change of dtype."""
    state = floating_state(backbone).items()
    return {key: value.flatten()[:: 1 + value.numel() // 16].float().cpu() for key, value in state}


def _updated(state: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    state.update(weights)  # in place, which keeps the layers' versions
    return state


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _refuse(cause: str, differences: list[str]) -> None:
    if differences:
        shown = "\n  ".join(differences[:8])
        raise ValueError(
            f"The adapter was trained on a backbone with {cause}. "
            f"{len(differences)} differences, first:\n  {shown}"
        )


def _structure(adapter: Adapter) -> dict[str, Any]:
    sites = adapter.film.sites if adapter.film else []
    layers = {f"layer {site.path}": f"{site.channels} channels" for site in sites}
    return {"features": str(adapter.interface.feature_dim)} | layers


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-2, atol=1e-6)
