"""Running a backbone on an example to learn which norms run, and on what rows."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .families import describe, looks_like_norm
from .site import Site

Run = Callable[[nn.Module, Tensor], Any]
Profiles = list[Tensor]  # an activation's mean along each of its axes


@contextmanager
def leaving_no_trace(backbone: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Modes, buffers, counters and random states are put back."""
    modules = list(backbone.modules())
    lazy = {m for m in modules if isinstance(m, nn.modules.lazy.LazyModuleMixin)}
    attributes = [(m.training, dict(vars(m)), dict(m._buffers)) for m in modules]
    buffers = [(b, b.clone()) for b in backbone.buffers() if not nn.parameter.is_lazy(b)]
    devices = {t.device for t in chain(backbone.parameters(), backbone.buffers()) if t.is_cuda}
    python_state = random.getstate()
    try:
        for module in modules:
            vars(module)["training"] = False
        with torch.random.fork_rng(devices), torch.no_grad():
            yield
    finally:
        random.setstate(python_state)
        for module, (training, before, registered) in zip(modules, attributes, strict=True):
            if module not in lazy:  # which has just learned its size, and must keep it
                vars(module).clear()
                vars(module).update(before)
                module._buffers.update(registered)
            vars(module)["training"] = training
        for buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)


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
