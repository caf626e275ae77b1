"""Timing and weighing two sides of a comparison in one run."""

import json
import statistics
import time
from contextlib import suppress
from itertools import accumulate, product

import torch

from mate_plugin.files import atomic_write

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def once(function):
    torch.get_device_module(DEVICE).synchronize()
    start = time.perf_counter()
    function()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


def seconds(*functions, budget=2.0, rounds=3):
    """Each function's median time. They take turns, so that drift in the machine hits all alike."""
    first = [once(function) for function in functions]
    if max(first) < 5:  # the heap takes a few rounds to reach its size
        first = [min(once(function) for _ in range(2)) for function in functions]
    repeats = [max(1, int(0.05 / taken)) for taken in first]
    budget /= 8 if DEVICE.type == "cuda" else 1  # where calls are short
    times, deadline = [[] for _ in functions], time.perf_counter() + budget
    while len(times[-1]) < rounds * repeats[-1] or time.perf_counter() < deadline:
        for function, count, taken in zip(functions, repeats, times, strict=True):
            taken += [once(function) for _ in range(count)]
    return [statistics.median(taken) for taken in times]


def peak_bytes(function):
    """The most tensor memory that `function` holds at once, beyond what was there."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def require_same(found, expected, tolerance):
    error = distance(found, expected)
    if not error <= tolerance:
        raise SystemExit(f"The two sides differ by {error:.1e}, so timing them means nothing.")
    return f"{error:.0e}"


def kept(jobs):
    """What each function in `jobs` gives, or gave before, by the path at which it is kept.

    Several processes can share the work: each skips what another has begun, and waits at the end.
    """
    from filelock import FileLock, Timeout

    for timeout, (path, compute) in product((0, -1), jobs.items()):
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout), FileLock(path.with_name(f".{path.name}.lock"), timeout=timeout):
            if not path.exists():
                content = json.dumps(compute()).encode()
                with atomic_write(path) as file:
                    file.write(content)
    return {path: json.loads(path.read_text()) for path in jobs}


def table(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def ms(taken):
    return f"{1e3 * taken:,.{2 if taken < 0.01 else 1 if taken < 0.1 else 0}f} ms"
