"""Running one norm with FiLM after it.

FiLM acts on whatever the user's norm computes. Where that is known exactly, the same result comes
from folding FiLM into the norm's weight and bias, which saves a pass over the activations and a
stored copy of them. A batch of small tasks is faster with all its FiLM in one operation.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.autograd import is_transformed
from .._torch.copies import BatchNorm, own_tensor
from .batch_norm import task_batch_norm
from .families import folded_copies, is_from_a_library, is_fused, run_in_turn
from .recomputed import film_on_chunks
from .site import Site
from .values import LayerValues

Shortcut = Callable[[Site, LayerValues, nn.Module, Tensor], Tensor]

# With less than this much for each task, a loop over tasks costs more than it saves.
_ENTRIES_WORTH_A_CALL = {"cpu": 2**14, "other": 2**22}


def norm_then_film(
    site: Site, film: LayerValues, images: int, norm: Any, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    tasks = len(film.scale)
    if tasks > 1 and (site.row_order is None or x.shape[site.row_axis] % tasks):
        raise ValueError(
            f"The rows that reach {site.path!r} cannot be matched to images, so several tasks "
            f"would be mixed up. Run one task at a time, or wrap with exclude=[{site.path!r}]."
        )
    if not (args or kwargs or is_transformed()) and (shortcut := _shortcut(site, film, norm, x)):
        return shortcut(site, film, norm, x)
    return run_in_turn(site, film, images, norm, x, *args, **kwargs)


def _shortcut(site: Site, film: LayerValues, norm: nn.Module, x: Tensor) -> Shortcut | None:
    """The best way that equals the norm and then FiLM, if there is any."""
    if not _folds_exactly(site, film, norm, x):
        return None
    if len(film.scale) == 1:
        return _folded_for_each_task
    is_plain = type(norm).forward is BatchNorm.forward
    in_chunks = site.row_axis == 0 and site.row_order == "together"
    if not (in_chunks and (is_plain or (film.scale.requires_grad and _treats_rows_alone(norm)))):
        return None
    entries = x.numel() // len(film.scale)
    if entries < _ENTRIES_WORTH_A_CALL["cpu" if x.is_cpu else "other"] and not is_fused(norm):
        return film_on_chunks
    if is_plain:
        return _folded_batch_norm
    # Slow for small tasks, but the one way left that stores no second copy.
    return _folded_for_each_task if entries >= min(_ENTRIES_WORTH_A_CALL.values()) else None


def _folded_for_each_task(site: Site, film: LayerValues, norm: nn.Module, x: Tensor) -> Tensor:
    copies = folded_copies(site, film, norm)
    if len(copies) == 1:
        return copies[0].forward(x)
    each = zip(copies, x.chunk(len(copies)), strict=True)
    return torch.cat([folded.forward(rows) for folded, rows in each])


def _folded_batch_norm(site: Site, film: LayerValues, norm: nn.Module, x: Tensor) -> Tensor:
    return task_batch_norm(norm, x, **film.fold(norm, site))


def can_absorb_film(site: Site, norm: nn.Module) -> bool:
    """Whether it is still the norm that wrapping tried, and still reads its own weight."""
    tried = type(norm).forward is site.kind.forward or (  # type: ignore[attr-defined]
        is_from_a_library(norm) and "BatchNorm" in type(norm).__name__
    )
    return site.foldable and tried and own_tensor(norm, "weight") is getattr(norm, "weight", None)


def _folds_exactly(site: Site, film: LayerValues, norm: nn.Module, x: Tensor) -> bool:
    if not (is_from_a_library(norm) and can_absorb_film(site, norm)):
        return False
    weight = getattr(norm, "weight", None)  # in half precision, it would round most scales to 1
    return (x if weight is None else weight).dtype == film.scale.dtype


def _treats_rows_alone(norm: nn.Module) -> bool:
    if isinstance(norm, BatchNorm):
        return not norm.training and norm.running_mean is not None
    return isinstance(norm, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)
