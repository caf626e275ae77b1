"""Looking at a backbone without changing it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn


@contextmanager
def leaving_no_trace(backbone: nn.Module, training: bool = False) -> Iterator[None]:
    """No gradients. Modes, buffers, counters and random states are put back."""
    modules = list(backbone.modules())
    lazy = {m for m in modules if isinstance(m, nn.modules.lazy.LazyModuleMixin)}
    attributes = [(m.training, dict(vars(m)), dict(m._buffers)) for m in modules]
    buffers = [(b, b.clone()) for b in backbone.buffers() if not nn.parameter.is_lazy(b)]
    devices = {t.device for t in chain(backbone.parameters(), backbone.buffers()) if t.is_cuda}
    python_state = random.getstate()
    try:
        for module in modules:
            vars(module)["training"] = training
        with torch.random.fork_rng(devices), torch.no_grad():
            yield
    finally:
        random.setstate(python_state)
        for module, (mode, before, registered) in zip(modules, attributes, strict=True):
            if module not in lazy:  # which has just learned its size, and must keep it
                vars(module).clear()
                vars(module).update(before)
                module._buffers.update(registered)
            vars(module)["training"] = mode
        for buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules
