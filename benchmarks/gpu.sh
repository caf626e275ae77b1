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
once benchmarks -m benchmarks embedding head growth overhead compiled specialized step scoring

train --out "$out/paper" --recipe paper
train --out "$out/paper-plain" --recipe paper --variant plain --init "$out/paper"
once paper-val -m mate_plugin compare "$out"/paper{-plain,,:other-task} --split val

for seed in 0 1 2; do
    options=(--variant baseline --centred --third-block --seed "$seed")
    train --out "$out/upright-$seed" "${options[@]}"
    train --out "$out/rotations-$seed" "${options[@]}" --rotations
    train --out "$out/longer-$seed" "${options[@]}" --rotations --baseline-steps 36000
    train --out "$out/taught-$seed" "${options[@]}" --rotations --teacher "$out/rotations-$seed"
    once "baselines-$seed-val" -m mate_plugin compare --split val \
        "$out"/{upright,rotations,longer,taught}-$seed
    for head in metaoptnet protonet r2d2; do
        options=(--init "$out/rotations-$seed" --head "$head" --seed "$seed") run=$out/$head-$seed
        train --out "$run-plain" "${options[@]}" --variant plain
        train --out "$run" "${options[@]}" --adapter-lr 3e-4
        once "$head-$seed-val" -m mate_plugin compare "$run"{-plain,,:other-task} --split val
    done
done
