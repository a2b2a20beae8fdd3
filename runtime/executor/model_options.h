#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kernels/tuning.h"
#include "loaders/chat/chat_options.h"
#include "runtime/executor/speculation_options.h"
#include "runtime/spec/rounding_plan.h"
#include "runtime/weights/mapping.h"

namespace lockstep {

// Messages name these by their flags. What is unset gets a default that suits the device.
struct ModelOptions {
  static constexpr int kUsualSequences = 256;

  Precision precision;  // as asked for; ModelFiles has the one that is served
  // --moe-gate-fp32 was not given, so a model that has an fp32 router keeps it.
  bool router_follows_model = true;
  bool dummy_weights = false;
  bool dequantize = false;
  MappingOptions mapping;
  ChatOptions chat;
  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;
  int block_size = 16;
  std::optional<int> num_kv_blocks;
  std::optional<int> cached_windows;
  std::optional<int> state_snapshots;
  double gpu_memory_utilization = 0.9;
  int expert_padding_kb = 4096;
  bool autotune = true;
  KernelChoices kernel_choices;
  bool profile_kernels = false;
  SpeculationOptions speculation;
};

struct EngineOptions {
  bool prefix_caching = true;
  // Of the requests that have been accepted and have not ended. A prompt counts once for any n.
  int max_queued_seqs = 1 << 18;
  int max_queued_tokens = 1 << 28;
};

}  // namespace lockstep
