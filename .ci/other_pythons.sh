#!/usr/bin/env bash
# Try the two ends of what the README promises, each under conda-forge's Python: the oldest Python with every
# requirement at its lower bound, and the newest Python that torch supports.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
oldest=$(<.python-version) newest=3.15
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

echo "Python $oldest, at the lower bounds"
micromamba create --quiet --yes --prefix "$work/oldest" --channel conda-forge "python=$oldest" pip
sed 's/>=/==/' requirements.txt >"$work/lower_bounds.txt"
"$work/oldest/bin/python" -m pip install --quiet -r "$work/lower_bounds.txt" pytest pytest-xdist pytest-timeout pandas
"$work/oldest/bin/python" -m pytest --quiet --numprocesses 2 --timeout 300 \
  tests/data/test_*.py tests/data/readers/test_tables.py tests/data/readers/test_datasets.py tests/models \
  tests/config/test_flags.py tests/training/test_runs.py tests/results/test_overwriting.py \
  tests/commands/test_python.py tests/commands/test_handing_over.py
rm -rf "$work/oldest"

echo "Python $newest, the demo"
micromamba create --quiet --yes --prefix "$work/newest" --channel conda-forge "python=$newest"
mkdir "$work/checkout"  # The demo makes its .venv there.
cp -r ./*.py .python-version imtrain launch requirements.txt "$work/checkout"
PYTHON=$work/newest/bin/python bash "$work/checkout/launch/demo.sh"
"$work/newest/bin/python" -c 'import json, sys; assert json.load(open(sys.argv[1]))["top1"] > 90' \
  "$work/checkout/runs/demo/result.json"
