#!/usr/bin/env bash
# The GPU tests and benchmarks, offline:  TIMM=path/to/timm/checkout bash benchmarks/gpu.sh PHOTOS [PART...]
# PHOTOS is a folder of JPEG photographs. The part `finetune` needs FINETUNE, a set with train/ and val/, and the part
# `cifar` needs CIFAR, which is CIFAR-10 as class folders. BENCH_FLAGS goes to each benchmark.
set -euo pipefail
data=$(realpath "${1:?give a folder of JPEG photographs}")
timm=$(realpath "${TIMM:?set TIMM to a checkout of timm}")
[ -z "${FINETUNE:-}" ] || FINETUNE=$(realpath "$FINETUNE")
[ -z "${CIFAR:-}" ] || CIFAR=$(realpath "$CIFAR")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${IMTRAIN_PYTHON:-.venv/bin/python}
[ -x "$python" ] || python=${IMTRAIN_PYTHON:-python3}
read -r -a more <<<"${BENCH_FLAGS:-}"
export HF_HUB_OFFLINE=1

benchmark() { "$python" -m "benchmarks.$1" "${@:2}" "${more[@]}"; }
versus() { benchmark training photos "$data" --timm "$timm" "$@"; }

all=(tests resnet18 mobilenet resnet50 finetune compiling cifar decoding inference features)
parts=("${@:2}")
[ ${#parts[@]} -gt 0 ] || parts=("${all[@]}")
for part in "${parts[@]}"; do
  case $part in
    tests) "$python" -m pytest tests/training/test_gpu.py --numprocesses 6 ;;
    resnet18) versus --model resnet18 ;;
    mobilenet) versus --model mobilenetv3_large_100 ;;
    resnet50) versus --model resnet50 --count 25600 --step_alone ;;
    finetune) benchmark finetune "${FINETUNE:?set FINETUNE to a data set}" --timm "$timm" --size 224 --peer_workers "$(nproc)" ;;
    compiling) benchmark features "$data" --parts compiling --count 10240 --batch 128 ;;
    cifar) benchmark plain_loop "${CIFAR:?set CIFAR to CIFAR-10 as class folders}" ;;
    decoding) benchmark gpu_decoding "$data" ;;
    inference) benchmark inference "$data" --timm "$timm" --peer_batch 256 --peer_workers "$(nproc)" ;;
    features) benchmark features "$data" --parts steps saving --count 10240 --batch 256 ;;
    *) echo "error: unknown part $part. Choose from: ${all[*]}." >&2; exit 2 ;;
  esac
done
