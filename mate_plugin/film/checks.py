"""Refusing the backbones, and the changes to one, that would lose a task without a sign."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.copies import layer_at
from .._torch.overlay import Overlay
from .._torch.probing import is_compiled, leaving_no_trace
from .._torch.trees import tensors_in
from .dual import DualBatchNorm
from .families import looks_like_norm, require_values
from .probe import Run
from .site import Site

_NOT_THE_SAME = (
    "With identity FiLM the backbone does not compute what it did. A conditioned call runs on "
    "copies of the modules above the norms, so they miss what a hook or a closure assigns to the "
    "originals. Store such values in a dict or a list, or return them."
)


def refuse_unsupported(backbone: nn.Module) -> None:
    """Report, all together, the parts that a task could not reach."""
    if not isinstance(backbone, nn.Module):
        raise TypeError(f"The backbone must be an nn.Module, got {type(backbone).__name__}.")
    problems = []
    for parameter in backbone.parameters():
        require_values(parameter, "The backbone")
    if type(backbone).state_dict is not nn.Module.state_dict and (
        invented := backbone.state_dict().keys() - nn.Module.state_dict(backbone).keys()
    ):
        problems.append(
            f"The backbone's own state_dict() makes keys such as {min(invented)!r}, which the "
            "wrapped model would lose. Wrap a module inside it, or hold it in an nn.Sequential."
        )
    for path, module in backbone.named_modules():
        where = repr(path) if path else "The backbone"
        if isinstance(module, Overlay | DualBatchNorm):
            problems.append(
                f"{where} is already wrapped ({type(module).__name__}). Pass the plain module; "
                "unwrap() returns it."
            )
            break
        if is_compiled(module):
            problems.append(f"{where} is compiled. Wrap first, then compile the wrapped model.")
        elif isinstance(module, nn.parallel.DistributedDataParallel) or (
            isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        ):
            problems.append(f"{where} is data-parallel. Wrap its .module, and parallelise that.")
        elif isinstance(module, torch.jit.ScriptModule) and not problems:
            problems.append(f"{where} is TorchScript. Wrap the Python module that it came from.")
    if problems:
        raise ValueError("\n".join(problems))


def require_identity(
    backbone: nn.Module, example: Tensor, run: Run, conditioned: Callable[..., Any]
) -> None:
    with leaving_no_trace(backbone):
        expected = tensors_in(run(backbone, example[[0, -1]]))
    with leaving_no_trace(backbone):
        try:
            found = tensors_in(conditioned(backbone, example[[0, -1]]))
        except (AttributeError, TypeError) as error:
            raise RuntimeError(_NOT_THE_SAME) from error
    if [t.shape for t in found] != [t.shape for t in expected]:
        raise RuntimeError(_NOT_THE_SAME)
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours.cpu().double(), theirs.cpu().double()
        if (ours - theirs).norm() > 0.05 * ours.norm():
            raise RuntimeError(_NOT_THE_SAME)


def require_norm(backbone: nn.Module, site: Site) -> nn.Module:
    """The layer at `site`: a norm, or something around one."""
    layer = layer_at(backbone, site.path)
    if not isinstance(layer, site.kind) and not any(map(looks_like_norm, layer.modules())):
        raise RuntimeError(
            f"{site.path!r} was a {site.kind.__name__} and is now a {type(layer).__name__}, so "
            "FiLM has lost its place. Fuse or replace layers before wrapping, or in the result of "
            "specialize."
        )
    return layer


def require_reached(backbone: nn.Module, site: Site, may_skip: bool) -> None:
    """For a norm that a call did not run. A closure above it cannot be pointed at the copies."""
    names = site.path.split(".")
    above = (layer_at(backbone, ".".join(names[:depth])) for depth in range(len(names)))
    if not may_skip or any(
        isinstance(value, FunctionType) and (name == "forward" or "<locals>" in value.__qualname__)
        for module in above
        for name, value in vars(module).items()
    ):
        raise RuntimeError(
            f"The conditioned call never reached {site.path!r}, which the backbone runs. It is "
            "called through a closure, a compiled block or another object that holds the "
            f"unconditioned layer. Call it as a child module, or wrap with exclude=[{site.path!r}]."
        )
