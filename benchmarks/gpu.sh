#!/usr/bin/env bash
# Everything that needs a GPU: the CUDA tests, the benchmarks, then ResNet-12 on CIFAR-FS.
# Run it again to continue where it stopped. It installs nothing and needs no network.
#
#   benchmarks/gpu.sh CIFAR_FS_FOLDER OUTPUT_FOLDER
set -euo pipefail
data=$(realpath "$1")
mkdir -p "$2"
out=$(realpath "$2")
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1
python=${PYTHON:-python3}
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "No CUDA device.")'

once() {
    local log=$out/$1.txt
    shift
    [ -f "$log" ] || { "$python" "$@" 2>&1 | tee "$log.partial" && mv "$log.partial" "$log"; }
}

train() {
    "$python" -m mate_plugin train --data "$data" --precision bfloat16 --resume --save-every 20 "$@"
}

once tests -m pytest -q tests/test_cuda.py
once benchmarks -m benchmarks embedding head growth overhead specialized step scoring
for recipe in fast paper; do
    run=$out/$recipe
    train --recipe $recipe --out "$run"
    train --recipe $recipe --variant plain --init "$run" --out "$run-plain"
    once "$recipe-val" -m mate_plugin compare "$run-plain" "$run" "$run:other-task" --split val
done
