"""Putting the embedder, the dual norms and FiLM together around a backbone."""

import inspect
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from . import adapter_file
from .adapter import Adapter, Interface
from .conditioner import Conditioner
from .embedding import Attention, MATEEmbedder
from .film.injector import FiLMInjector, Preset, floating_like
from .film.probe import leaving_no_trace
from .film.selection import Patterns, refuse_unsupported
from .model import MATEModel, call_method
from .outputs import Select, pick_features, take_rows
from .svm import Solver


def wrap_backbone(
    backbone: nn.Module,
    example_images: Tensor,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    select: Select = None,
    freeze_backbone: bool = False,
    preset: Preset = "default",
    fusion: Literal["film", "concat"] = "film",
    attention: Attention = "svm",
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
        select: Where the features are in a structured output: a key, a position or a function.
            They are flattened for the SVM. Calls still return the whole output.
        freeze_backbone: Train the adapter alone, and keep the backbone in eval mode.
        preset: `"paper"` gives the paper's wide, random generators on the raw embedding, and
            fresh second norms. Conditioned calls then differ from the backbone at once.
        fusion: `"concat"` appends the embedding to the features in place of FiLM.
        attention: See `MATEEmbedder`.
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
    options = {name: value for name, value in locals().items() if name in _OPTIONS}
    refuse_unsupported(backbone)
    if hasattr(backbone, "mate"):
        raise ValueError(
            "The backbone has an attribute `mate`, which the wrapper needs. Rename it."
        )
    if fusion not in ("film", "concat"):
        raise ValueError(f'fusion must be "film" or "concat", got {fusion!r}.')
    if not isinstance(example_images, Tensor) or example_images.ndim < 2 or not len(example_images):
        raise ValueError(
            "example_images must be a tensor that holds a batch of at least one image."
        )
    embedder = MATEEmbedder(attention, C=C, epsilon=epsilon, solver=solver)

    def run(module: nn.Module, images: Tensor) -> Any:
        rows = torch.tensor([0, -1]).repeat(len(images) // 2)  # as the probe repeats the example
        kwargs = take_rows(example_kwargs or {}, len(example_images), rows)
        return call_method(method, (), kwargs, module, images)

    with leaving_no_trace(backbone):
        try:
            output = run(backbone, example_images[[0, -1]])
        except Exception as error:
            error.add_note(
                f"The backbone failed on example_images, {example_images.dtype} of shape "
                f"{tuple(example_images.shape)} on {example_images.device}. They must be one batch "
                "without a task axis. Further arguments go in example_kwargs."
            )
            raise
        feature_dim = pick_features(output, select, 2).shape[1]
    parameters = tuple(inspect.signature(getattr(backbone, method)).parameters)
    interface = Interface(example_images.ndim, feature_dim, method, select, parameters)

    conditioner = film = None
    if fusion == "film":
        with torch.random.fork_rng([]):
            conditioner = Conditioner(feature_dim, preset == "paper")
            film = FiLMInjector(
                backbone,
                example_images,
                conditioner.width,
                include=include,
                exclude=exclude,
                dual_norms=True,
                preset=preset,
                run=run,
            )
        conditioner.to(floating_like(backbone, example_images))
    adapter = Adapter(interface, options, embedder, conditioner, film)
    net = MATEModel(backbone, adapter)
    adapter.train(backbone.training)
    return _frozen(net, backbone) if freeze_backbone else net


def _frozen(net: MATEModel, backbone: nn.Module) -> MATEModel:
    net.mate.options["freeze_backbone"] = True
    net.mate.frozen_names = [name for name, p in backbone.named_parameters() if p.requires_grad]
    backbone.requires_grad_(False).eval()
    net.mate.requires_grad_()
    return net


_OPTIONS = frozenset(wrap_backbone.__kwdefaults__ or ())


def load_adapter(
    backbone: nn.Module,
    example_images: Tensor,
    path: str | PathLike[str],
    *,
    check_weights: bool = True,
    **options: Any,
) -> MATEModel:
    """Wrap `backbone` with the settings in a file from `save_adapter`, and load the adapter.

    The backbone must already hold the weights that the adapter was saved beside, and the model
    takes its train or eval mode. Loading runs no code,
    so options that were functions or classes must be passed again.

    Args:
        backbone: A plain backbone.
        example_images: As for `wrap_backbone`.
        path: The adapter's file.
        check_weights: Refuse a backbone of the right architecture with other weights.
        **options: Options of `wrap_backbone`, which override the saved ones.

    Raises:
        ValueError: The file is damaged, or the backbone differs; the message says where.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> backbone, images = nn.BatchNorm1d(8), torch.randn(4, 8)
        >>> with TemporaryDirectory() as folder:
        ...     wrap_backbone(backbone, images, C=0.5).save_adapter(f"{folder}/a.safetensors")
        ...     net = load_adapter(backbone, images, f"{folder}/a.safetensors")
        >>> net.mate.embedder.C
        0.5
    """
    header, tensors = adapter_file.read(Path(path))
    if missing := [name for name in header["options_in_code"] if name not in options]:
        raise ValueError(f"{path} cannot hold code. Pass {missing} as when the model was wrapped.")
    options = header["options"] | options
    # Frozen last, so that a refused backbone is left as it was.
    net = wrap_backbone(backbone, example_images, **options | {"freeze_backbone": False})
    adapter_file.restore(net.mate, backbone, header, tensors, check_weights)
    return _frozen(net, backbone) if options["freeze_backbone"] else net
