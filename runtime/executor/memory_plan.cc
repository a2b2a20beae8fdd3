#include "runtime/executor/memory_plan.h"

#include <algorithm>

#include "base/status.h"
#include "runtime/executor/host_limits.h"

namespace lockstep {
namespace {

constexpr int kHostBatchTokens = 2048;
constexpr int kDeviceBatchTokens = 8192;
constexpr int kFewestBatchTokens = 256;
// Rows of the cache are indexed in 32 bits.
constexpr int64_t kMostCacheTokens = int64_t{1} << 30;

// Of one rank. The prefix cache fills whatever it is given, so the default leaves most memory
// alone. Where the weights take most of it, the KV cache gets half of the rest.
int64_t HostCacheBytes(int64_t ranks, int64_t weight_bytes) {
  const int64_t memory = ReadHostLimits().memory_bytes, left = memory - ranks * weight_bytes;
  return std::min(int64_t{4} << 30, std::clamp(left / 2, memory / 64, memory / 8)) / ranks;
}

absl::StatusOr<int64_t> GpuCacheBytes(DeviceMemory memory, double utilization, int64_t reserved,
                                      int64_t least) {
  const auto used = static_cast<double>(memory.total - memory.free + reserved);
  const double allowed = static_cast<double>(memory.total) * utilization;
  if (allowed - used >= static_cast<double>(least)) return static_cast<int64_t>(allowed - used);
  return Invalid(
      "no room for the KV cache: %.1f GB is in use, and --gpu-memory-utilization allows %.1f GB",
      used * 1e-9, allowed * 1e-9);
}

}  // namespace

void PlanLimits(const ModelOptions& options, bool gpu, ModelInfo& model) {
  // All ranks' tokens may choose the experts of one.
  const int batch_tokens = options.max_num_batched_tokens.value_or(std::max(
      (gpu ? kDeviceBatchTokens : kHostBatchTokens) / model.layout.dp(), kFewestBatchTokens));
  model.max_model_len = options.max_model_len.value_or(model.spec.max_positions);
  model.scheduling = {options.max_num_seqs.value_or(ModelOptions::kUsualSequences), batch_tokens,
                      options.block_size};
  model.scheduling.max_drafts = options.speculation.tokens;
  model.speculation = options.speculation;
  model.max_expert_padding = int64_t{options.expert_padding_kb} << 10;
}

absl::StatusOr<SchedulingLimits> PlanCache(const ModelInfo& model, const ModelOptions& options,
                                           std::optional<DeviceMemory> memory,
                                           int64_t weight_bytes) {
  const CacheSpec& cache = model.cache;
  SchedulingLimits limits = model.scheduling;
  const int block = limits.block_size;
  // A model without full attention keeps nothing for all its tokens but their ids and routes.
  const int64_t block_bytes =
      std::max(cache.groups[0].BlockBytes(block),
               int64_t{2} * block * std::max(model.spec.routes().per_token(), 2));
  const int64_t sequence_blocks = limits.BlocksFor(model.max_model_len);
  const int64_t needed_blocks = options.max_model_len ? sequence_blocks : 1;

  const int64_t state_bytes = cache.StateBytes();
  const char* flag = state_bytes > 0 ? "--num-state-snapshots" : "--num-cached-windows";
  const auto room_beside = [&](int64_t reserved) -> absl::StatusOr<int64_t> {
    if (!memory) return HostCacheBytes(model.layout.size(), weight_bytes);
    absl::StatusOr<int64_t> room =
        GpuCacheBytes(*memory, options.gpu_memory_utilization, reserved, block_bytes);
    if (room.ok() || reserved == 0) return room;
    return Invalid("%s; %.1f GB of it is for --max-num-seqs and %s", room.status().message(),
                   static_cast<double>(reserved) * 1e-9, flag);
  };

  const std::optional<int> given =
      state_bytes > 0 ? options.state_snapshots : options.cached_windows;
  limits.cached_prefixes = given.value_or(0);
  if (state_bytes > 0) {
    // Running sequences' states take a third at most, or two if --max-num-seqs asks for more. That
    // is only a limit: frameworks pass one that suits models without such states.
    const bool asked = options.max_num_seqs.has_value();
    if (!asked || (memory && !options.num_kv_blocks)) {
      LS_ASSIGN_OR_RETURN(const int64_t room, room_beside(limits.cached_prefixes * state_bytes));
      const int64_t each = (memory && !given ? 2 : 1) * state_bytes;
      const int64_t most = std::max<int64_t>(room / 3 * (asked ? 2 : 1) / each, 1);
      limits.max_sequences = static_cast<int>(std::min<int64_t>(limits.max_sequences, most));
    }
    // Each one's latest snapshot would otherwise evict those that are meant to last.
    limits.cached_prefixes = given.value_or(limits.max_sequences);
  }

  // Unless their number is given, further windows or snapshots take a third of the rest.
  SchedulingLimits one_more = limits;
  one_more.cached_prefixes += given ? 0 : 1;
  const int64_t reserved = cache.BoundedBytes(limits);
  const int64_t prefix_bytes = cache.BoundedBytes(one_more) - reserved;
  const auto prefixes_in = [&](int64_t room) { return prefix_bytes > 0 ? room / prefix_bytes : 0; };
  int64_t blocks = options.num_kv_blocks.value_or(0);
  int64_t prefixes = prefixes_in(blocks * block_bytes / 2);
  if (!options.num_kv_blocks) {
    LS_ASSIGN_OR_RETURN(const int64_t budget, room_beside(reserved));
    prefixes =
        prefixes_in(std::clamp<int64_t>(budget - needed_blocks * block_bytes, 0, budget / 3));
    blocks = (budget - prefixes * prefix_bytes) / block_bytes;
    if (!memory) blocks = std::max(blocks, needed_blocks);
    // Every sequence at its longest is as much as is worth having.
    blocks = std::min(blocks, sequence_blocks * limits.max_sequences);
  }
  blocks = std::min(blocks, kMostCacheTokens / block);
  if (blocks < needed_blocks) {
    return Invalid(
        "--max-model-len is %d, but the KV cache holds only %d tokens; lower it or raise %s",
        model.max_model_len, blocks * block,
        options.num_kv_blocks ? "--num-kv-blocks" : "--gpu-memory-utilization");
  }
  limits.blocks = static_cast<int>(blocks);

  // A window or a snapshot is of use only beside its blocks of full attention.
  const int64_t prefix_blocks = cache.MostBoundedBlocks(one_more) - cache.MostBoundedBlocks(limits);
  const int64_t useful =
      std::min(blocks, kMostCacheTokens / 2 / block) / std::max<int64_t>(prefix_blocks, 1);
  limits.cached_prefixes += static_cast<int>(std::min(prefixes, useful));
  if (cache.MostBoundedBlocks(limits) * block > kMostCacheTokens) {
    return Invalid("the %s cache passes the limit of 2^30 tokens; lower --max-num-seqs or %s",
                   state_bytes > 0 ? "recurrent states'" : "sliding windows'", flag);
  }
  return limits;
}

}  // namespace lockstep
