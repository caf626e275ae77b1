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

with_control() {
    local name=$1 run=$out/$1
    shift
    train --out "$run" "$@"
    train --out "$run-plain" "$@" --variant plain --init "$run"
    once "$name-val" -m mate_plugin compare "$run-plain" "$run" "$run:other-task" --split val
}
with_control paper --recipe paper
with_control fast --recipe fast

for pooled in no-pooled pooled; do
    train --out "$out/$pooled-rotations" --variant baseline --$pooled --rotations
done
train --out "$out/pooled" --variant baseline --pooled
once baselines-val -m mate_plugin compare "$out/fast:baseline" "$out"/{pooled,*-rotations} --split val
for rate in 3e-4 2e-3; do
    train --out "$out/adapter-$rate" --init "$out/fast" --adapter-lr $rate
done
once rates-val -m mate_plugin compare "$out"/{fast-plain,fast,adapter-*} --split val
