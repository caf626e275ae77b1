"""Checkpoint files. Reading one never runs code."""

import io
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from ...files import atomic_write
from ..backbones import Conv4
from ..network import BackboneWithHead
from .old_format import read_old_format

FORMAT_VERSION = 2


def save(path: Path, contents: dict[str, Any]) -> None:
    data = io.BytesIO()  # torch's own writer turns a full disk into an obscure error
    torch.save({"format_version": FORMAT_VERSION, **contents}, data)
    with atomic_write(path) as file:
        file.write(data.getbuffer())


def load(path: Path) -> dict[str, Any]:
    data = io.BytesIO(path.read_bytes())
    if not _is_intact(data):
        raise ValueError(f"{path} is damaged: it fails its checksums. Restore it from a copy.")
    try:
        if data.getbuffer()[:2] == b"PK":
            contents = torch.load(data, map_location="cpu", weights_only=True)
        else:
            contents = read_old_format(data)
    except MemoryError:
        raise
    except Exception:  # a damaged pickle can raise nearly any type
        raise ValueError(
            f"{path} is damaged, is not a checkpoint, or holds more than tensors. Objects are not "
            "loaded, because that could run code: save a state_dict."
        ) from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__}, not a checkpoint.")
    check_version(path, contents)
    return contents


def _is_intact(data: io.BytesIO) -> bool:
    """torch.save writes a zip file with checksums, unless told not to. torch.load reads none."""
    try:
        if not zipfile.is_zipfile(data):  # torch's older format, or left for it to refuse
            return True
        archive = zipfile.ZipFile(data)
        return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, ValueError):
        return False
    finally:
        data.seek(0)


def check_version(path: Path, contents: dict[str, Any]) -> None:
    if contents.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(f"{path} has format {contents['format_version']}. Upgrade mate_plugin.")


def load_baseline(network: BackboneWithHead, contents: dict[str, Any], source: object) -> None:
    """Start a plain network from one of our checkpoints, one of MetaOptNet's, or a state_dict."""
    weights = contents.get("embedding", contents)
    try:
        network.net.load_state_dict({_our_key(k, network): v for k, v in weights.items()})
    except RuntimeError as error:
        raise ValueError(f"{source} does not fit the backbone. {str(error)[:600]}") from None
    if head := contents.get("head"):
        network.head.load_state_dict({k.removeprefix("module."): v for k, v in head.items()})


def _our_key(key: str, network: BackboneWithHead) -> str:
    key = key.removeprefix("module.")
    if isinstance(network.net, Conv4):  # MetaOptNet's is encoder.0.block.0.weight
        key = re.sub(r"^encoder\.(\d)\.block\.", r"\1.", key)
    return key


def weights_of(network: BackboneWithHead) -> dict[str, Any]:
    """Under MetaOptNet's two keys, so that its code can read a baseline of ours."""
    weights = {name: module.state_dict() for name, module in _parts(network).items()}
    return weights if network.centre is None else weights | {"centre": network.centre}


def restore(network: BackboneWithHead, contents: dict[str, Any]) -> None:
    for name, module in _parts(network).items():
        module.load_state_dict(contents[name])
    restore_centre(network, contents)


def restore_centre(network: BackboneWithHead, contents: dict[str, Any]) -> None:
    if "centre" in contents:
        network.centre = contents["centre"].to(network.head.scale.device)


def _parts(network: BackboneWithHead) -> dict[str, torch.nn.Module]:
    parts = {"embedding": network.net, "head": network.head, "classifier": network.classifier}
    return {name: module for name, module in parts.items() if module is not None}
