#!/usr/bin/env bash
# Runs pytest from a built checkout with another release of transformers than the one in .venv.
#
#   tests/transformers.sh RELEASE [PYTEST_ARGUMENT...]    by default, tests/python/test_releases.py
set -euo pipefail
cd "$(dirname "$0")/.."
(($# > 0)) || { echo "usage: $0 RELEASE [PYTEST_ARGUMENT...]" >&2; exit 2; }
release=$1 venv=.venv/transformers-$1
shift

# It sees .venv's packages behind its own, so pip adds only those that this release needs otherwise.
if [[ ! -e $venv/installed.stamp ]]; then
  .venv/bin/python -m venv --without-pip "$venv"
  packages() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }
  packages .venv >"$(packages "$venv")/base.pth"
  "$venv/bin/python" -m pip install -q --no-compile --no-warn-conflicts "transformers==$release"
  touch "$venv/installed.stamp"
fi
OMP_NUM_THREADS=1 exec "$venv/bin/python" -m pytest -q "${@:-tests/python/test_releases.py}"
