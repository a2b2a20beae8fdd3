#!/usr/bin/env bash
# Installs what is missing, builds everything optimised into build/, and runs every test.
set -euo pipefail
cd "$(dirname "$0")/.."

deploy/setup.sh test --build-only
# pip takes over a minute on one core, and the build does not need its packages.
deploy/setup.sh test &
python_setup=$!
trap wait EXIT # A failed build leaves no pip running.
cmake -S . -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DLOCKSTEP_TESTS=ON \
  -DLOCKSTEP_CUDA="${LOCKSTEP_CUDA:-AUTO}" -DLOCKSTEP_WERROR="${LOCKSTEP_WERROR:-OFF}"
cmake --build build --parallel "$(nproc)"
ctest --test-dir build --parallel "$(nproc)" --output-on-failure --no-tests=error
wait "$python_setup"
# Without bytecode, each Python subprocess would compile torch again.
unset PYTHONDONTWRITEBYTECODE
# Much of a test is waiting for a daemon. More workers would each hold a copy of the pretrained model.
OMP_NUM_THREADS=1 LOCKSTEP_BUILD_DIR=$PWD/build .venv/bin/python -m pytest -q -n 2 --dist worksteal
