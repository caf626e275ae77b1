"""The command's use of memory. The library leaves such settings of the process alone."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, to fault it in again next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, mallopt = -1, -4, ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("can't allocate memory", "not enough memory", "bad_alloc")  # the CPU's has no type
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


@contextmanager
def within_free_memory(device: torch.device) -> Iterator[None]:
    """Make an allocation past the free memory fail. Linux would grant it, and then kill us."""
    if platform.system() != "Linux" or device.type != "cpu":  # CUDA maps far more than it uses
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _bytes("/proc/self/status", "VmData") + _free_bytes()
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _free_bytes() -> int:
    free = _bytes("/proc/meminfo", "MemAvailable") + _bytes("/proc/meminfo", "SwapFree")
    with suppress(OSError, ValueError):  # a container's limit, or "max"
        allowed = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, allowed - _bytes("/proc/self/status", "RssAnon"))
    return free


def _bytes(file: str, name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", Path(file).read_text())[0])
