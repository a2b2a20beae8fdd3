#!/usr/bin/env bash
# Runs tests under the sanitizers, where every report is fatal.
#
#   tests/sanitize.sh [thread] [address]
#
# thread: TSan on the runtime, the thread pool and the daemon, with tests/grpc_tsan.cc.
# address: ASan, its leak check and UBSan on the loaders, the runtime and the daemon.
set -euo pipefail
cd "$(dirname "$0")/.."
(($# > 0)) || set -- thread address

# shellcheck source=tests/sanitized_build.sh
source tests/sanitized_build.sh

run_cpp_tests() {
  local name
  build "$@"
  for name in "${@:2}"; do "build-$1/tests/bin/$name" --gtest_brief=1; done
}

run_daemon_tests() {
  build "$1" lockstepd lockstep lockstep_descriptors
  LOCKSTEP_BUILD_DIR=$PWD/build-$1 .venv/bin/python -m pytest -q --sanitized \
    --deselect tests/e2e/test_load.py::test_random_traffic_on_emulated_cuda \
    --deselect tests/e2e/test_startup_errors.py::test_a_shape_that_cuda_does_not_take \
    tests/e2e/test_{api,load,loading,logprobs,operations,security,soak,startup_errors}.py \
    tests/http_api --ignore tests/http_api/test_weight_transfer.py \
    tests/python/test_{mappings,transactions,update_failures}.py \
    tests/parallel/test_same_bits.py::test_one_to_four_ranks_give_the_bits_of_one_process \
    tests/parallel/test_rank_updates.py::test_each_path_gives_a_cold_start
}

for sanitizer in "$@"; do
  case $sanitizer in
    thread) run_cpp_tests thread runtime_test thread_pool_test ;;
    address) run_cpp_tests address loaders_test runtime_test ;;
    *) echo "unknown sanitizer '$sanitizer'; expected thread or address" >&2 && exit 2 ;;
  esac
  run_daemon_tests "$sanitizer"
done
echo "sanitize: clean"
