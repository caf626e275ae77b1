"""`mate-plugin export`."""

import io
import json
import logging
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from ...files import atomic_write
from .model import PhotoModel

_LARGEST_ONNX_FILE = 2**31 - 2**24  # protobuf's limit, less some room for the graph


class _FromPixels(nn.Module):
    def __init__(self, model: PhotoModel) -> None:
        super().__init__()
        self.preprocess, self.classifier = model.preprocess, model.classifier

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.preprocess(images)).softmax(1)


def export(model: Path, out: Path) -> None:
    """One file, from uint8 (n, side, side, 3) to probabilities, with the class names in it."""
    writers = {".onnx": _onnx, ".pt2": _pt2}
    if out.suffix.lower() not in writers:
        raise ValueError(f"The file's name must end in .onnx or .pt2, got {out.name}.")
    if os.path.lexists(out):
        raise ValueError(f"{out} exists. Move it, or choose another name.")
    fitted = PhotoModel.load(model, torch.device("cpu"))
    side, classes = fitted.preprocess.side or 0, fitted.classifier.classes_.tolist()
    example = torch.zeros(2, side, side, 3, dtype=torch.uint8)
    program = torch.export.export(
        _FromPixels(fitted).eval(), (example,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    content = writers[out.suffix.lower()](
        program, {"classes": json.dumps(classes), "side": f"{side}"}
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out, replace=False) as file:
        file.write(content)
    print(
        f"{out} takes uint8 RGB images (n, {side}, {side}, 3), and gives each class's probability."
    )


def _pt2(program: torch.export.ExportedProgram, about: dict[str, str]) -> bytes:
    content = io.BytesIO()
    torch.export.save(program, content, extra_files=about)
    return content.getvalue()


def _onnx(program: torch.export.ExportedProgram, about: dict[str, str]) -> bytes:
    import onnxscript  # noqa: F401 (so that its absence is reported by name)

    if sum(tensor.nbytes for tensor in program.state_dict.values()) > _LARGEST_ONNX_FILE:
        raise ValueError("One ONNX file holds at most 2 GB of weights. Export to .pt2.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["images"], "output_names": ["probabilities"]}
        result = torch.onnx.export(program, verbose=False, **names)  # type: ignore[arg-type]
    assert result is not None
    result.model.metadata_props.update(about)
    return result.model_proto.SerializeToString()
