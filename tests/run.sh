#!/usr/bin/env bash
# Installs what is missing, builds everything optimised into build/, and runs every test.
#
#   tests/run.sh [--quick]    --quick runs the tests for before a commit, and downloads no model
set -euo pipefail
cd "$(dirname "$0")/.."

ctest_selection=() pytest_selection=()
case $#:$* in
  0:) ;;
  1:--quick)
    # Every C++ test but these, which take seconds each.
    ctest_selection=(--exclude-regex 'NoBitUnderRandomLoad|UnderEverySchedule|WithinTheFp64Bound|Of2048Tokens')
    # Collecting the other files would import much that the marked tests do not need.
    mapfile -t marked < <(grep -rlF --include='test_*.py' pytest.mark.quick tests | sort)
    pytest_selection=(-m 'quick and not downloads' "${marked[@]}")
    export HF_HUB_OFFLINE=1 ;;
  *) echo "usage: $0 [--quick]" >&2; exit 2 ;;
esac

deploy/setup.sh test --build-only
# pip takes over a minute on one core, and the build does not need its packages.
deploy/setup.sh test &
python_setup=$!
trap wait EXIT # A failed build leaves no pip running.
cmake -S . -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DLOCKSTEP_TESTS=ON \
  -DLOCKSTEP_CUDA="${LOCKSTEP_CUDA:-AUTO}" -DLOCKSTEP_WERROR="${LOCKSTEP_WERROR:-OFF}"
cmake --build build --parallel "$(nproc)"
ctest --test-dir build --parallel "$(nproc)" --output-on-failure --no-tests=error \
  "${ctest_selection[@]}"
wait "$python_setup"
# Without bytecode, each Python subprocess would compile torch again.
unset PYTHONDONTWRITEBYTECODE
# Much of a test is waiting for a daemon. More workers would each hold a copy of the pretrained model.
OMP_NUM_THREADS=1 LOCKSTEP_BUILD_DIR=$PWD/build .venv/bin/python -m pytest -q -n 2 --dist worksteal \
  "${pytest_selection[@]}"
# verl, and three releases of transformers: the oldest that the package takes, the last that verl
# does, and the newest.
(($# > 0)) || printf '%s\n' tests/verl.sh 'tests/transformers.sh '{5.6.2,5.10.4,5.27.1} |
  xargs -L 1 -P 2 env LOCKSTEP_BUILD_DIR="$PWD/build"
