"""The processes of a run: one, or those that `torchrun` started."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed


@dataclass(frozen=True)
class World:
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    rank: int = 0
    size: int = 1

    def on_first[Result](self, function: Callable[[], Result]) -> Result:
        """Run `function` in the first process, and give all its result or its error.

        Only that process touches the run's folder, so machines need no shared disk.
        """
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = function()
            except Exception as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def gather[Result](self, value: Result) -> list[Result]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def share_buffers(self, module: torch.nn.Module) -> None:
        """Give every process the statistics that the first one saves."""
        for buffer in module.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, 0)


def pick_device(name: str | None) -> torch.device:
    """`name`, or else CUDA if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"--device must be cpu, cuda or cuda:N, got {name!r}.") from None
    if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.is_available()):
        raise ValueError(f"--device {name} is not available. Use cpu, or a machine with CUDA.")
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", device.index or 0))
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    return device


@contextmanager
def join_world(device_name: str | None) -> Iterator[World]:
    device = pick_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(device, distributed.get_rank(), distributed.get_world_size())
        gc.collect()  # DistributedDataParallel can abort the process if it outlives the group
        distributed.barrier()
    finally:
        distributed.destroy_process_group()
