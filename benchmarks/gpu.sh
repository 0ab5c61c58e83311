#!/usr/bin/env bash
# The GPU tests and benchmarks, offline:  TIMM=path/to/timm/checkout bash benchmarks/gpu.sh DATA [PART...]
# DATA is a folder of JPEG photographs. Each part takes under ten minutes on an H100.
# BENCH_FLAGS goes to each benchmark; "--count 32 --batch 8 --repeats 1" makes a dry run on a CPU.
set -euo pipefail
data=$(realpath "${1:?give a folder of JPEG photographs}")
timm=$(realpath "${TIMM:?set TIMM to a checkout of timm}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${IMTRAIN_PYTHON:-.venv/bin/python}
[ -x "$python" ] || python=${IMTRAIN_PYTHON:-python3}
read -r -a more <<<"${BENCH_FLAGS:-}"
export HF_HUB_OFFLINE=1

versus() { "$python" -m benchmarks.training photos "$data" --timm "$timm" "$@" "${more[@]}"; }

parts=("${@:2}")
[ ${#parts[@]} -gt 0 ] || parts=(tests resnet18 mobilenet resnet50 features)
for part in "${parts[@]}"; do
  case $part in
    tests) "$python" -m pytest tests/training/test_gpu.py --numprocesses 6 ;;
    resnet18) versus --model resnet18 --compile ;;
    mobilenet) versus --model mobilenetv3_large_100 --compile ;;
    resnet50) versus --model resnet50 --compile --pack --count 25600 ;;
    features) "$python" -m benchmarks.features "$data" --parts steps saving --count 10240 --batch 256 "${more[@]}" ;;
    *) echo "error: unknown part $part. Choose tests, resnet18, mobilenet, resnet50 or features." >&2; exit 2 ;;
  esac
done
