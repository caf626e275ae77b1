"""Putting the embedder, the dual norms and FiLM together around a backbone."""

from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ._torch.probing import leaving_no_trace
from .adapter import Adapter, Interface, Options, file
from .adapter.interface import Select, is_returned_in_training
from .embedding import Attention
from .film.checks import refuse_unsupported
from .film.probe import Patterns
from .model import MATEModel
from .presets import PresetName
from .svm import Solver


def wrap_backbone(
    backbone: nn.Module,
    example_images: Tensor,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    select: Select = None,
    freeze_backbone: bool = False,
    preset: PresetName = "default",
    fusion: Literal["film", "concat"] = "film",
    attention: Attention | Literal["auto"] = "auto",
    C: float = 0.1,
    epsilon: float = 1.0,
    solver: Solver = "torch",
    method: str = "forward",
    example_kwargs: dict[str, Any] | None = None,
) -> MATEModel:
    """Add MATE to a backbone: dual BatchNorm and FiLM, conditioned on the support set.

    The wrapped model shares the backbone's modules and parameters, and computes what the backbone
    did until it is trained. Build the optimiser afterwards, from `net.parameters()`.

    Args:
        backbone: Any module with norm layers. It is not modified.
        example_images: One small batch, of the size and on the device of the real ones.
        include: Norms to condition: paths, globs or classes. A path also matches what is under it.
            The default is every BatchNorm, or every norm if there is no BatchNorm.
        exclude: Norms to leave alone, in the same form.
        select: Where the features are: a key or a position in a structured output, a function of
            the output, or the path of an inner layer, for a model that ends in a classifier.
            They are flattened for the SVM. Calls still return the whole output.
        freeze_backbone: Train the adapter alone, and keep the backbone in eval mode.
        preset: `"paper"` gives the paper's wide, random generators on the raw embedding, and
            fresh second norms. Conditioned calls then differ from the backbone at once.
        fusion: `"concat"` appends the embedding to the features in place of FiLM.
        attention: See `MATEEmbedder`. `"auto"` is `"relevance"`, or the paper's `"svm"` with its
            preset or with `"concat"`.
        C: See `MATEEmbedder`.
        epsilon: See `MATEEmbedder`.
        solver: See `MATEEmbedder`.
        method: The method of the backbone to call, such as `"encode_image"`.
        example_kwargs: Further arguments that the backbone needs to run on the example.

    Raises:
        ValueError: No norm runs, a pattern matches nothing, the output is ambiguous, or a part of
            the backbone is compiled or already wrapped.
        RuntimeError: The backbone reaches a norm in a way that conditioning cannot follow.

    Examples:
        >>> backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten())
        >>> support, labels = torch.randn(4, 3, 8, 8), torch.tensor([0, 0, 1, 1])
        >>> net = wrap_backbone(backbone, support)
        >>> task = net.embed_task(support, labels)
        >>> net(torch.randn(6, 3, 8, 8), task=task).shape
        torch.Size([6, 288])
    """
    given = locals()
    options = Options(**{field.name: given[field.name] for field in fields(Options)})
    refuse_unsupported(backbone)
    if hasattr(backbone, "mate"):
        raise ValueError(
            "The backbone has an attribute `mate`, which the wrapper needs. Rename it."
        )
    if not isinstance(example_images, Tensor) or example_images.ndim < 2 or not len(example_images):
        raise ValueError(
            "example_images must be a tensor that holds a batch of at least one image."
        )
    with torch.inference_mode(False):  # or else the adapter could never train
        return MATEModel(backbone, Adapter(backbone, example_images, options))


def load_adapter(
    backbone: nn.Module,
    example_images: Tensor,
    path: str | PathLike[str],
    *,
    check_weights: bool = True,
    **options: Any,
) -> MATEModel:
    """Wrap `backbone` with the settings in a file from `save_adapter`, and load the adapter.

    If the file holds the backbone's weights too, they are loaded into `backbone`. If not, it must
    already have them. The model takes its train or eval mode. Loading runs no code, so options that
    were functions or classes must be passed again.

    Args:
        backbone: A plain backbone.
        example_images: As for `wrap_backbone`.
        path: The adapter's file, or the folder from `save_pretrained`.
        check_weights: With `False`, the backbone keeps its weights, whatever they are.
        **options: Options of `wrap_backbone`, which override the saved ones.

    Raises:
        ValueError: The file is damaged, or the backbone differs; the message says where.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> backbone, images = nn.BatchNorm1d(8), torch.randn(4, 8)
        >>> with TemporaryDirectory() as folder:
        ...     wrap_backbone(backbone, images, C=0.5).save_adapter(f"{folder}/a.safetensors")
        ...     net = load_adapter(backbone, images, f"{folder}/a.safetensors")
        >>> net.mate.options.C
        0.5
    """
    path = Path(path, file.NAME_IN_A_FOLDER) if Path(path).is_dir() else Path(path)
    header, tensors = file.FILE.read(path)
    if missing := [name for name in header["options_in_code"] if name not in options]:
        raise ValueError(f"{path} cannot hold code. Pass {missing} as when the model was wrapped.")
    options = header["options"] | options
    if header["format_version"] == 1 and _ignored_select(backbone, example_images, options):
        options["select"] = None
    # Frozen last, so that a refused backbone is left as it was.
    adapter = wrap_backbone(backbone, example_images, **options | {"freeze_backbone": False}).mate
    file.restore(adapter, backbone, header, tensors, check_weights)
    adapter.options = replace(adapter.options, freeze_backbone=options["freeze_backbone"])
    return MATEModel(backbone, adapter)


def _ignored_select(backbone: nn.Module, example: Tensor, options: dict[str, Any]) -> bool:
    """Format 1 ignored a name when the output was one tensor. Today it could pick a layer."""
    if not isinstance(name := options["select"], str):
        return False
    run = Interface.on_example(options["method"], example, options["example_kwargs"] or {})
    with leaving_no_trace(backbone):
        is_tensor = isinstance(run(backbone, example[[0, -1]]), Tensor)
    return is_tensor and not is_returned_in_training(backbone, example[[0, -1]], run, name)
