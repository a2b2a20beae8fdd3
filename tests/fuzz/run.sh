#!/usr/bin/env bash
# Fuzzes the readers under ASan and UBSan, and stops at the first finding.
#
#   tests/fuzz/run.sh [SECONDS [safetensors] [config] [tokenizer] [aoa] [delta] [http] [jinja]]
#
# SECONDS is for each reader, 180 by default. The corpus grows in build-address/fuzz. A finding is
# saved beside it, and build-address/tests/bin/READER_fuzz FILE repeats it.
set -euo pipefail
cd "$(dirname "$0")/../.."

seconds=${1:-180}
readers=("${@:2}")
((${#readers[@]} > 0)) || readers=(safetensors config tokenizer aoa delta http jinja)

# shellcheck source=tests/sanitized_build.sh
source tests/sanitized_build.sh
build address "${readers[@]/%/_fuzz}"
.venv/bin/python -m tests.fuzz.seeds build-address/fuzz
for reader in "${readers[@]}"; do
  corpus=build-address/fuzz/$reader
  "build-address/tests/bin/${reader}_fuzz" "$corpus" -artifact_prefix="$corpus-" \
    -max_total_time="$seconds" -timeout=20 -max_len=4096 \
    -verbosity=0 -print_funcs=0 -print_final_stats=1
done
echo "fuzz: no findings"
