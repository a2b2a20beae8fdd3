#!/usr/bin/env bash
# From a bare machine to a pretrained MoE model, served in RL mode and verified.
# It downloads 2.7 GB and needs 4 GB of memory. Arguments go to lockstepd.
#
# On a machine with an NVIDIA GPU it serves on the GPU, or stops and says why it cannot. Pass
# --device cpu or set LOCKSTEP_CUDA=OFF to use the CPU there.
set -euo pipefail
cd "$(dirname "$0")/.."

model=ibm-granite/granite-3.1-1b-a400m-instruct
question="In three sentences, what is a mixture-of-experts language model?"
prompt="<|start_of_role|>user<|end_of_role|>$question<|end_of_text|>
<|start_of_role|>assistant<|end_of_role|>"

step() { printf '\n== %s\n' "$*"; }

cuda=${LOCKSTEP_CUDA:-AUTO}
device=${LOCKSTEP_DEVICE:-auto}
if [[ " $*" =~ .*\ --device[\ =]([^\ ]+) ]]; then device=${BASH_REMATCH[1]}; fi
if [[ ${cuda^^} != OFF ]] && deploy/has-nvidia-gpu.sh; then
  # Left to choose, the daemon would fall back to the CPU if the driver were missing.
  if [[ $device == auto ]]; then
    step "Found an NVIDIA GPU, so the demo will serve on it or stop (--device cpu uses the CPU)"
    device=cuda
  fi
  # Beside a GPU, AUTO would insist on a toolkit.
  if [[ $device == cpu && ${cuda^^} == AUTO ]]; then cuda=OFF; fi
fi
if [[ $device == cuda && ${cuda^^} != OFF ]]; then cuda=ON; fi

step "Installing and building"
LOCKSTEP_CUDA=${cuda^^} deploy/setup.sh demo
# A folder that is already configured keeps its tests.
[[ -e build/build.ninja ]] ||
  cmake -S . -B build -G Ninja -DLOCKSTEP_TESTS=OFF -DLOCKSTEP_CUDA="$cuda"
cmake -S . -B build -DLOCKSTEP_CUDA="$cuda" >/dev/null
cmake --build build --parallel "$(nproc)" --target lockstepd lockstep

step "Downloading $model"
.venv/bin/hf download "$model" --include '*.json' --include '*.safetensors'

step "FD_ENABLE_RL=1 lockstepd --model $model --device $device"
log=$(mktemp)
FD_ENABLE_RL=1 build/bin/lockstepd --model "$model" --port 0 "$@" --device "$device" \
  2> >(tee "$log" >&2) &
daemon=$!
trap 'kill $daemon 2>/dev/null && wait $daemon; rm -f "$log"' EXIT
until LOCKSTEP_SERVER=$(grep -oP 'serving on \K\S+' "$log"); do
  kill -0 $daemon 2>/dev/null || exit 1
  sleep 0.2
done
export LOCKSTEP_SERVER

step "lockstep generate: $question"
build/bin/lockstep generate "$prompt" --temperature 0 --max-tokens 200

step "lockstep verify"
build/bin/lockstep verify

served=$(build/bin/lockstep info | grep -oP '^device +\K.*')
if [[ $served == *", sm_"* ]]; then kind=GPU; else kind=CPU; fi
step "Served on the $kind: $served"
