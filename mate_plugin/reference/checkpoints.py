"""Checkpoint files. Reading one never runs code."""

import io
import pickle
import struct
from pathlib import Path
from typing import Any

import torch

from ..files import atomic_write
from .learner import Learner

FORMAT_VERSION = 1


def save(path: Path, contents: dict[str, Any]) -> None:
    data = io.BytesIO()  # torch's own writer turns a full disk into an obscure error
    torch.save({"format_version": FORMAT_VERSION, **contents}, data)
    with atomic_write(path) as file:
        file.write(data.getbuffer())


def load(path: Path) -> dict[str, Any]:
    data = io.BytesIO(path.read_bytes())
    try:
        contents = torch.load(data, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, struct.error):
        raise ValueError(
            f"{path} is damaged, is not a checkpoint, or holds more than tensors. Objects are not "
            "loaded, because that could run code: save a state_dict."
        ) from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__}, not a checkpoint.")
    check_version(path, contents)
    return contents


def check_version(path: Path, contents: dict[str, Any]) -> None:
    if contents.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(f"{path} has format {contents['format_version']}. Upgrade mate_plugin.")


def load_baseline(learner: Learner, contents: dict[str, Any], source: object) -> None:
    """Start a plain learner from one of our checkpoints, one of MetaOptNet's, or a state_dict."""
    weights = contents.get("embedding", contents)
    try:
        learner.net.load_state_dict({k.removeprefix("module."): v for k, v in weights.items()})
    except RuntimeError as error:
        raise ValueError(f"{source} does not fit the backbone. {str(error)[:600]}") from None
    if head := contents.get("head"):
        learner.head.load_state_dict({k.removeprefix("module."): v for k, v in head.items()})


def weights_of(learner: Learner) -> dict[str, Any]:
    """Under MetaOptNet's two keys, so that its code can read a baseline of ours."""
    return {name: module.state_dict() for name, module in _parts(learner).items()}


def restore(learner: Learner, contents: dict[str, Any]) -> None:
    for name, module in _parts(learner).items():
        module.load_state_dict(contents[name])


def _parts(learner: Learner) -> dict[str, torch.nn.Module]:
    parts = {"embedding": learner.net, "head": learner.head, "classifier": learner.classifier}
    return {name: module for name, module in parts.items() if module is not None}
