"""What counts as a norm layer, and how FiLM fits on each one."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.copies import BatchOrInstanceNorm, copy_of
from .site import Site
from .values import LayerValues

_CHANNELS_FIRST = (BatchOrInstanceNorm, nn.GroupNorm)
_CHANNELS_LAST = (nn.LayerNorm, nn.RMSNorm)


def looks_like_norm(module: nn.Module) -> bool:
    """Torch's own families, and any class named like a norm that has a weight a channel."""
    if isinstance(module, _CHANNELS_FIRST + _CHANNELS_LAST):
        return True
    weight = getattr(module, "weight", None) if "norm" in type(module).__name__.lower() else None
    return isinstance(weight, Tensor) and weight.ndim > 0 and weight.numel() == max(weight.shape)


def require_values(tensor: Tensor, who: str) -> None:
    if tensor.is_meta:
        raise RuntimeError(
            f"{who} has a tensor on the meta device, as after offloading. Keep the norms and the "
            "adapter in memory: load or move them before wrapping, or call to_empty and then load."
        )


def is_from_a_library(norm: nn.Module) -> bool:
    """Whether its `forward` is one that always reads its own `weight` and `bias`."""
    library = type(norm).forward.__module__.partition(".")[0]
    return library in ("torch", "torchvision", "timm", "transformers") and "forward" not in vars(
        norm
    )


def is_fused(norm: nn.Module) -> bool:
    """Whether it ends in an activation, as timm's do, so that FiLM cannot act on its output."""
    return hasattr(norm, "act")


def run_in_turn(
    site: Site, film: LayerValues, images: int, norm: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """The norm, then FiLM. timm fuses norm, drop and activation: FiLM goes before the drop."""
    if is_fused(norm) and isinstance(drop := getattr(norm, "drop", None), nn.Module):
        norm = copy_of(norm, drop=lambda x: drop(film.apply(x, site, images)))
        return norm.forward(*args, **kwargs)
    return film.apply(norm.forward(*args, **kwargs), site, images)


def folded_copies(site: Site, film: LayerValues, norm: nn.Module) -> list[nn.Module]:
    """For each task, a copy of `norm` that applies FiLM itself."""
    folded = film.fold(norm, site)
    each = zip(*(tensor.unbind() for tensor in folded.values()), strict=True)
    return [copy_of(norm, **dict(zip(folded, tensors, strict=True))) for tensors in each]


def describe(paths: tuple[str, ...], norm: Any, args: tuple, kwargs: dict) -> Site | None:
    """Find the channel axis by trial: the one on which FiLM equals a change of weight and bias.

    A subclass may permute its input or add an activation, so its class says too little. Returns
    None for a look-alike that does not behave like a norm.
    """
    x = args[0]
    channels, usual_axis = _channels(norm)
    usual = Site(paths, type(norm), channels, usual_axis)
    if type(norm).__module__.startswith("torch.nn.modules.") and "forward" not in vars(norm):
        return replace(usual, has_shift=hasattr(norm, "bias"))
    axes = dict.fromkeys((usual_axis, 1, -1, *range(x.ndim)))
    axes = dict.fromkeys(axis for axis in axes if axis < x.ndim and x.shape[axis] == channels)
    for has_shift, axis in product((True, False), axes):
        site = replace(usual, channel_axis=axis, has_shift=has_shift)
        if _folds(site, norm, args, kwargs):
            return site
    if axes and isinstance(norm, _CHANNELS_FIRST + _CHANNELS_LAST):
        return replace(usual, channel_axis=next(iter(axes)), foldable=False)
    return None


def _channels(norm: Any) -> tuple[int, int]:
    if isinstance(norm, _CHANNELS_FIRST):
        return norm.num_channels if isinstance(norm, nn.GroupNorm) else norm.num_features, 1
    if isinstance(norm, _CHANNELS_LAST):
        axis = -3 if len(norm.normalized_shape) == 3 else -1
        return norm.normalized_shape[axis], axis
    return norm.weight.numel(), 1


def _folds(site: Site, norm: nn.Module, args: tuple, kwargs: dict) -> bool:
    # Random values, since a backbone's own may be zeros on which anything agrees.
    x = torch.randn_like(args[0])
    weight = getattr(norm, "weight", None)
    if weight is not None:
        norm = copy_of(norm, weight=torch.rand_like(weight) + 0.5)
    like = x if weight is None else weight
    film = LayerValues(*torch.rand(2, 1, site.channels, dtype=like.dtype, device=x.device) + 0.5)
    with suppress(RuntimeError, TypeError, AttributeError, IndexError):  # a wrong guess can crash
        folded = folded_copies(site, film, norm)[0].forward(x.clone(), *args[1:], **kwargs)
        in_turn = run_in_turn(site, film, 1, norm, x, *args[1:], **kwargs)
        tolerance = max(1e-4, 8 * torch.finfo(x.dtype).eps)
        return torch.allclose(folded, in_turn, rtol=tolerance, atol=tolerance)
    return False
