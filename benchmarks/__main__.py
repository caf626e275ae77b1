"""python -m benchmarks [NAME ...] prints the tables of docs/speed.md, on CUDA if there is one."""

import sys

import torch

from mate_plugin.reference.memory import keep_freed_memory

from . import adapting, solver, trainer, wrapper
from .measure import DEVICE

BENCHMARKS = {
    "embedding": solver.embedding,
    "head": solver.head,
    "growth": solver.growth,
    "overhead": wrapper.overhead,
    "compiled": wrapper.compiled,
    "specialized": wrapper.specialized,
    "import": wrapper.importing,
    "refine": adapting.refinement,
    "photos": adapting.photos,
    "step": trainer.whole_step,
    "scoring": trainer.scoring,
}

if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"No benchmark {sorted(unknown)}. Choose from {list(BENCHMARKS)}.")
keep_freed_memory()  # for both sides: page faults are large and erratic
hardware = (
    torch.cuda.get_device_name()
    if DEVICE.type == "cuda"
    else torch.backends.cpu.get_cpu_capability()
)
print(f"torch {torch.__version__}, {hardware}, {torch.get_num_threads()} threads")
for name in sys.argv[1:] or BENCHMARKS:
    torch.manual_seed(0)
    BENCHMARKS[name]()
