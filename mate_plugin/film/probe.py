"""Running a backbone on an example to learn which norms run, and on what rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.copies import BatchNorm
from .._torch.probing import leaving_no_trace
from .families import describe, looks_like_norm
from .site import Site

Run = Callable[[nn.Module, Tensor], Any]
Profiles = list[Tensor]  # an activation's mean along each of its axes
Pattern = str | type
Patterns = Pattern | Sequence[Pattern] | None


def find_sites(backbone: nn.Module, example: Tensor, run: Run) -> list[Site]:
    """Every norm that images pass through in eval mode, in the order in which they run.

    The batches [a, b] and [a, b, a, b] show which axis holds the images, and in what order.
    """
    paths = defaultdict(list)
    for path, module in backbone.named_modules(remove_duplicate=False):
        if looks_like_norm(module):
            paths[module].append(path)
    sites: dict[nn.Module, Site | None] = {}
    seen: list[dict[nn.Module, list[Profiles]]] = []

    def observe(norm: nn.Module, args: tuple, kwargs: dict) -> None:
        if args and isinstance(args[0], Tensor) and args[0].ndim > 1:
            seen[-1][norm].append(_profiles(args[0]))
            if norm not in sites:
                sites[norm] = describe(tuple(paths[norm]), norm, args, kwargs)

    with leaving_no_trace(backbone), ExitStack() as hooks:
        for norm in paths:
            hooks.enter_context(norm.register_forward_pre_hook(observe, with_kwargs=True))
        pair = example[[0, -1]]
        if pair.is_floating_point():  # the example may be all zeros
            pair = pair + torch.rand_like(pair)
        for batch in (pair, torch.cat([pair, pair])):
            seen.append(defaultdict(list))
            run(backbone, batch)

    found = {site: norm for norm, site in sites.items() if site is not None}
    inside = tuple(f"{path}." if path else "" for site in found for path in site.paths)
    outermost = (s for s in found if not s.path or not s.path.startswith(inside))
    placed = (_with_rows(s, seen[0][found[s]], seen[1][found[s]]) for s in outermost)
    return [site for site in placed if site is not None]


def _profiles(x: Tensor) -> Profiles:
    size = x.abs().float()
    return [size.mean([a for a in range(x.ndim) if a != axis]) for axis in range(x.ndim)]


def _with_rows(site: Site, two: list[Profiles], four: list[Profiles]) -> Site | None:
    """None if no call depends on the batch, as for a norm on learned queries."""
    if len(two) != len(four):  # called for each image in turn
        return replace(site, row_order=None)
    layouts = {_layout(*call) for call in zip(two, four, strict=True)}
    if layouts == {None}:
        return None
    layout = layouts.pop()
    if layouts or layout is None:
        return replace(site, row_order=None)
    return replace(site, row_axis=layout[0], row_order=layout[1])


def _layout(two: Profiles, four: Profiles) -> tuple[int, Any] | None:
    grown = [axis for axis, (a, b) in enumerate(zip(two, four, strict=True)) if len(a) != len(b)]
    if not grown:
        return None
    axis = grown[0]
    small, large = two[axis], four[axis]
    if len(grown) > 1 or len(large) != 2 * len(small) or len(small) % 2:
        return axis, None
    errors = {
        "together": float((large - small.repeat(2)).norm()),
        "interleaved": float((large - small.view(-1, 2).repeat(1, 2).flatten()).norm()),
    }
    order = min(errors, key=errors.__getitem__)
    allowed = 0.05 * (small - small.mean()).norm() + 1e-5 * small.norm()
    return axis, order if len(small) == 2 or errors[order] <= allowed else None


def select(
    backbone: nn.Module, sites: list[Site], include: Patterns, exclude: Patterns
) -> list[Site]:
    """By default the BatchNorms, or every norm if there is no BatchNorm."""
    if not sites:
        raise ValueError(
            f"No norm layer ran in {type(backbone).__name__}, so there is nowhere to put FiLM. "
            'Choose a backbone with norm layers. Only wrap_backbone(fusion="concat") needs none.'
        )
    if include is None:
        batch_norms = [s for s in sites if isinstance(backbone.get_submodule(s.path), BatchNorm)]
        chosen = batch_norms or sites
    else:
        chosen = _matching(backbone, sites, include, "include")
    excluded = [] if exclude is None else _matching(backbone, sites, exclude, "exclude")
    chosen = [site for site in chosen if site not in excluded]
    if not chosen:
        raise ValueError(f"include={include!r} and exclude={exclude!r} leave no norm layer.")
    return chosen


def _matching(backbone: nn.Module, sites: list[Site], patterns: Patterns, name: str) -> list[Site]:
    matched: set[Site] = set()
    for pattern in [patterns] if isinstance(patterns, Pattern) else patterns or ():
        found = {site for site in sites if _matches(backbone, site, pattern)}
        if not found:
            shown = ", ".join(site.path for site in sites[:12]) + ", …" * (len(sites) > 12)
            raise ValueError(f"{name}={pattern!r} matches none of the norms that run: {shown}.")
        matched |= found
    return [site for site in sites if site in matched]


def _matches(backbone: nn.Module, site: Site, pattern: Pattern) -> bool:
    if isinstance(pattern, type):
        return isinstance(backbone.get_submodule(site.path), pattern)
    return any(fnmatchcase(p, pattern) or fnmatchcase(p, f"{pattern}.*") for p in site.paths)
