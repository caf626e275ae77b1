"""Opening pretrained backbones and trained runs, each with its preprocessing."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import MATEModel, load_adapter
from ..adapter import file
from . import zoo
from .data import Preprocess
from .evaluation.compare import TrainedRun, run_and_suffixes
from .training.folder import RunFolder

DEFAULT_BACKBONE = "facebook/dinov2-small"


class Run(NamedTuple):
    """What `load_run` returns.

    Attributes:
        net: The wrapped backbone, in eval mode.
        preprocess: What it expects of images.
        head: `head(query_features, support_features, support_labels)` gives the run's logits.
    """

    net: MATEModel
    preprocess: Preprocess
    head: Callable[[Tensor, Tensor, Tensor], Tensor]


def load_run(path: str | PathLike[str], device: torch.device | str = "cpu") -> Run:
    """The best checkpoint of a run from `mate-plugin train`, or of `"RUN:baseline"`.

    A model that never sees the task comes with a fresh adapter, which changes nothing.

    Raises:
        ValueError: The folder is not a run, or its checkpoint is missing or damaged.
    """
    return _opened(str(path), torch.device(device))[0]


def load_backbone(
    name: str | PathLike[str] = DEFAULT_BACKBONE, image_size: int | None = None
) -> tuple[nn.Module, Preprocess]:
    """A pretrained module from images to features, in eval mode, and its preprocessing.

    Args:
        name: A timm or Hugging Face name, a folder that either library saved, or a run of ours.
        image_size: The default is the one that it was trained on.

    Raises:
        ValueError: There is no such backbone, or it cannot take that size.
        OSError: It could not be downloaded.
    """
    return backbone_called(str(name), image_size)[:2]


def backbone_called(name: str, size: int | None) -> tuple[nn.Module, Preprocess, zoo.Blueprint]:
    name = name.removeprefix("hf-hub:")  # as timm spells it
    if RunFolder(run_and_suffixes(name)[0]).is_run():
        run, blueprint = _opened(name, torch.device("cpu"))
        if size not in (None, run.preprocess.size):
            raise ValueError(f"{name} was trained at {run.preprocess.size} px. Keep to that size.")
        return run.net, run.preprocess, blueprint
    if name in zoo.OURS:
        raise ValueError(f"{name} has no pretrained weights. Train it, and pass the run's folder.")
    blueprint = zoo.describe(name)
    size = size or blueprint.size or 224
    backbone = zoo.build(blueprint, size, weights=name)
    if (adapter := Path(name, file.NAME_IN_A_FOLDER)).exists():  # from save_pretrained
        is_pooled = getattr(backbone, "pooler", True) is not None
        if not is_pooled or file.FILE.read(adapter)[0]["options"].get("select") != "pooler_output":
            raise ValueError(
                f"{adapter} learned from other features than this backbone gives here. Open it "
                "with load_adapter, and pass that to FewShotClassifier."
            )
        backbone = load_adapter(backbone, torch.zeros(2, 3, size, size), adapter, select=None)
    return backbone, blueprint.preprocess(size, cropping=True), blueprint


def _opened(name: str, device: torch.device) -> tuple[Run, zoo.Blueprint]:
    run = TrainedRun(name, device)
    size, blueprint = run.settings.size, run.settings.described()
    net = run.network.wrapped(torch.zeros(2, 3, size, size, device=device))
    return Run(net, blueprint.preprocess(size), run.network.logits), blueprint
