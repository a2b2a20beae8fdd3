#!/usr/bin/env bash
# Tests lockstep.verl against verl from PyPI, from a built checkout. It installs verl under .venv.
#
#   tests/verl.sh [PYTEST_ARGUMENT...]    by default the contract test, which needs no Ray
#   tests/verl.sh tests/verl_plugin/test_runs.py    whole runs of the example, under Ray
set -euo pipefail
cd "$(dirname "$0")/.."
export LOCKSTEP_BUILD_DIR=${LOCKSTEP_BUILD_DIR:-$PWD/build} OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1
clients/python/examples/verl/install.sh
exec .venv/verl/bin/python -m pytest -q "${@:-tests/verl_plugin/test_contract.py}"
