#include "runtime/executor/memory_plan.h"

#include <algorithm>

#include "runtime/executor/host_limits.h"

namespace lockstep {
namespace {

// Rows of a pool are indexed in 32 bits.
constexpr int64_t kMostPoolTokens = int64_t{1} << 30;

// Of one rank. The prefix cache fills whatever it is given, so the default leaves most memory
// alone. Where the weights take most of it, the KV cache gets half of the rest.
int64_t HostPoolBytes(const Model& model) {
  const int64_t memory = ReadHostLimits().memory_bytes, ranks = model.group->size();
  const int64_t left = memory - ranks * static_cast<int64_t>(model.weights->bytes());
  return std::min(int64_t{4} << 30, std::clamp(left / 2, memory / 64, memory / 8)) / ranks;
}

// The main pool and the cached windows share this, if the options do not size them.
absl::StatusOr<int64_t> Budget(const Model& model, const ModelOptions& options, int64_t reserved,
                               int64_t least) {
  const std::optional<DeviceMemory> memory = model.backend->device().Memory();
  if (!memory) return HostPoolBytes(model);
  const auto used = static_cast<double>(memory->total - memory->free + reserved);
  const double allowed = static_cast<double>(memory->total) * options.gpu_memory_utilization;
  if (allowed - used >= static_cast<double>(least)) return static_cast<int64_t>(allowed - used);
  return Invalid(
      "no room for the KV pool: %.1f GB is in use, and --gpu-memory-utilization allows %.1f GB",
      used * 1e-9, allowed * 1e-9);
}

}  // namespace

absl::StatusOr<PoolSize> SizePools(const Model& model, const ModelOptions& options) {
  const int block = options.block_size;
  const KvCache::BlockBytes bytes = model.block_bytes();
  // A model of sliding layers alone keeps nothing but routes in the main pool.
  const int64_t block_bytes =
      std::max<int64_t>(bytes.main, int64_t{2} * block * model.config.routes_per_token());
  const int64_t sequence_blocks = (model.max_model_len + block - 1) / block;
  const int64_t needed_blocks = options.max_model_len ? sequence_blocks : 1;
  Scheduler::Limits limits = model.scheduling;
  limits.cached_windows = options.cached_windows.value_or(0);

  // Unless they are given, cached windows take a third, and the main pool the rest.
  const int64_t window_bytes = options.cached_windows ? 0 : bytes.window * limits.blocks_behind();
  const auto windows_in = [&](int64_t room) { return window_bytes > 0 ? room / window_bytes : 0; };
  int64_t blocks = options.num_kv_blocks.value_or(0);
  int64_t windows = windows_in(blocks * block_bytes / 2);
  if (!options.num_kv_blocks) {
    LS_ASSIGN_OR_RETURN(const int64_t budget,
                        Budget(model, options, bytes.window * limits.window_blocks(), block_bytes));
    windows = windows_in(std::clamp<int64_t>(budget - needed_blocks * block_bytes, 0, budget / 3));
    blocks = (budget - windows * window_bytes) / block_bytes;
    if (!model.backend->device().Memory()) blocks = std::max(blocks, needed_blocks);
    // Every sequence at its longest is as much as is worth having.
    blocks = std::min(blocks, sequence_blocks * options.max_num_seqs);
  }
  blocks = std::min(blocks, kMostPoolTokens / block);
  if (blocks < needed_blocks) {
    return Invalid(
        "--max-model-len is %d, but the KV pool holds only %d tokens; lower it or raise %s",
        model.max_model_len, blocks * block,
        options.num_kv_blocks ? "--num-kv-blocks" : "--gpu-memory-utilization");
  }

  // A window is of use only beside its blocks of the main pool.
  const int64_t useful =
      std::min(blocks, kMostPoolTokens / 2 / block) / std::max(limits.blocks_behind(), 1);
  limits.cached_windows += static_cast<int>(std::min(windows, useful));
  if (limits.window_blocks() * block > kMostPoolTokens) {
    return Invalid(
        "the window pool passes the limit of 2^30 tokens; lower --max-num-seqs or "
        "--num-cached-windows");
  }
  return PoolSize{static_cast<int>(blocks), limits.cached_windows};
}

}  // namespace lockstep
