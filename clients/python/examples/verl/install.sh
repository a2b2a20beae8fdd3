#!/usr/bin/env bash
# Makes .venv/verl, with verl from PyPI, and builds Lockstep unless LOCKSTEP_BUILD_DIR names a build.
set -euo pipefail
cd "$(dirname "$0")/../../../.."

if [[ -z ${LOCKSTEP_BUILD_DIR:-} ]]; then
  deploy/setup.sh test
  # A folder that is already configured keeps its options.
  [[ -e build/build.ninja ]] ||
    cmake -S . -B build -G Ninja -DLOCKSTEP_TESTS=OFF -DLOCKSTEP_CUDA="${LOCKSTEP_CUDA:-AUTO}"
  cmake --build build --parallel "$(nproc)" --target lockstepd lockstep_shared
fi

# verl needs an older transformers than .venv has. It sees .venv's packages, such as torch, behind
# its own.
venv=.venv/verl
requirements="verl==0.9.1 TransferQueue==0.1.11 ray==2.61.0 cachetools"
if [[ $(cat $venv/installed.stamp 2>/dev/null) != "$requirements" ]]; then
  .venv/bin/python -m venv --without-pip $venv
  packages() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }
  packages .venv >"$(packages $venv)/base.pth"
  # shellcheck disable=SC2086
  $venv/bin/python -m pip install -q --no-compile --no-warn-conflicts $requirements
  rm -rf "$(packages $venv)/tests" # verl's wheel has this package, which would hide our tests.
  echo "$requirements" >$venv/installed.stamp
fi
