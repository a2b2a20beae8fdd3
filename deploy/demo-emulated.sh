#!/usr/bin/env bash
# Runs a pretrained checkpoint through the CUDA backend on a machine without a GPU: the kernels run
# on the emulator, with the tuner on. It checks that the greedy text equals the CPU's, and that
# Generate equals Score in every bit.
#
#   deploy/demo-emulated.sh [MODEL]    a hub name or a folder; the default is the demo's model
#
# If LOCKSTEP_BUILD_DIR names a build with the tests, nothing is installed or built.
set -euo pipefail

if (($# > 1)) || [[ ${1:-} == -* ]]; then
  echo "usage: $0 [MODEL]" >&2
  exit 2
fi
model=${1:-ibm-granite/granite-3.1-1b-a400m-instruct}
[[ ! -d $model ]] || model=$(realpath "$model")
build=${LOCKSTEP_BUILD_DIR:+$(realpath "$LOCKSTEP_BUILD_DIR")}
cd "$(dirname "$0")/.."

prompt="The capital of France is"
tokens=4

step() { printf '\n== %s\n' "$*"; }

if [[ -z $build ]]; then
  step "Installing and building"
  build=build
  deploy/setup.sh test --build-only
  deploy/setup.sh demo
  cmake -S . -B build -G Ninja -DLOCKSTEP_TESTS=ON -DLOCKSTEP_CUDA="${LOCKSTEP_CUDA:-AUTO}" >/dev/null
  cmake --build build --parallel "$(nproc)" --target lockstepd lockstepd-emulated lockstep
fi

folder=$model
if [[ ! -d $model ]]; then
  step "Downloading $model"
  folder=$(.venv/bin/hf download --quiet "$model" --include '*.json' --include '*.safetensors')
fi

work=$(mktemp -d)
daemon=
stop() {
  [[ -n $daemon ]] || return 0
  local pid=$daemon
  daemon=
  kill "$pid" 2>/dev/null && wait "$pid"
}
trap 'stop || true; rm -rf "$work"' EXIT

# serve PROGRAM FLAG...: the tuner tries every row count up to these limits, so they are small.
serve() {
  local log=$work/$1.log
  : >"$log"
  "$build/bin/$1" --model "$folder" --port 0 --enable-rl --max-num-seqs 2 \
    --max-num-batched-tokens 16 --max-model-len 64 --num-kv-blocks 16 "${@:2}" \
    2> >(tee -a "$log" >&2) &
  daemon=$!
  until LOCKSTEP_SERVER=$(grep -oP 'serving on \K\S+' "$log"); do
    kill -0 "$daemon" 2>/dev/null || exit 1
    sleep 0.2
  done
  export LOCKSTEP_SERVER
}

generate() {
  "$build/bin/lockstep" --json generate "$prompt" --temperature 0 --max-tokens $tokens \
    --ignore-eos --routed-experts
}

step "Generating on the CPU"
serve lockstepd --device cpu
generate >"$work/cpu.json"
stop

step "Generating and scoring on the emulated GPU"
# The GPU has room for the weights even if FP8 is upcast to bf16. With a seeded clock the tuner
# picks tiles other than the defaults.
megabytes=$(du -Lsm "$folder" | cut -f1)
export CUDA_EMULATOR_MEMORY_MB=${CUDA_EMULATOR_MEMORY_MB:-$((2 * megabytes + 1024))}
export CUDA_EMULATOR_CLOCK_SEED=${CUDA_EMULATOR_CLOCK_SEED:-1}
serve lockstepd-emulated --device cuda
generate >"$work/gpu.json"
ids=$(.venv/bin/python -c 'import json, sys
reply = json.load(sys.stdin)
print(*reply["prompt_token_ids"], *reply["completions"][0]["token_ids"])' <"$work/gpu.json")
"$build/bin/lockstep" --json score --token-ids "$ids" --routed-experts >"$work/score.json"
stop

step "Comparing"
.venv/bin/python - "$prompt" "$work"/lockstepd-emulated.log "$work"/{cpu,gpu,score}.json <<'EOF'
import json
import sys
from pathlib import Path

# A float is printed with the digits that give its bits back, so equal digits mean equal bits.
prompt, log, *files = sys.argv[1:]
cpu, gpu, score = (json.loads(Path(file).read_text(), parse_float=str) for file in files)
cpu, gpu = cpu["completions"][0], gpu["completions"][0]
print(f"CPU:          {prompt + cpu['text']!r}")
print(f"emulated GPU: {prompt + gpu['text']!r}")

count = len(gpu["token_ids"])
checks = {
    "the tuner ran": "autotune: done" in Path(log).read_text(),
    "the greedy text equals the CPU's": all(cpu[key] == gpu[key] for key in ("token_ids", "text")),
    f"Generate equals Score in {count} log-probs": gpu["logprobs"] == score["logprobs"][-count:],
}
if routes := gpu["routed_experts"]:
    checks[f"Generate equals Score in {len(routes)} routes"] = routes == score["routed_experts"]
for name, holds in checks.items():
    print("passed:" if holds else "FAILED:", name)
sys.exit(0 if all(checks.values()) else 1)
EOF
