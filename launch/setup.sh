#!/usr/bin/env bash
# Create .venv, and install requirements.txt and any other requirements files that are passed as arguments.
# Files that have already been installed are skipped.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
# Newer versions of Python work too, but some requirements have no wheels for them yet.
version=$(<"$root/.python-version")

require_version() {
  "$1" -c "import sys; sys.exit(sys.version_info < (${version/./, }))" ||
    { echo "error: imtrain needs Python $version or newer. $2" >&2; exit 1; }
}

if [ -x "$venv/bin/pip" ]; then
  require_version "$venv/bin/python" "Delete $venv, and run this again."
else
  python=${PYTHON:-python$version}
  [ -n "${PYTHON:-}" ] || "$python" -c '' 2>/dev/null || python=python3
  require_version "$python" "Set PYTHON to a suitable interpreter."
  "$python" -m venv "$venv"
fi
for list in "$root/requirements.txt" "$@"; do
  installed=$venv/installed-$(cksum <"$list" | cut -d' ' -f1)
  [ -e "$installed" ] && continue
  echo "Installing $list into $venv"
  "$venv/bin/python" -m pip install --quiet -r "$list"
  touch "$installed"
done
