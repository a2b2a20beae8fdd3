#pragma once

#include <vector>

#include "kernels/arena.h"
#include "runtime/spec/model_spec.h"
#include "runtime/spec/precision.h"

namespace lockstep {

// What every layer keeps of past tokens. The scheduler decides whose each block is.
//
// There are two pools. A sequence has a block of the main one for all its tokens, and blocks of the
// window pool for its last few (ModelConfig::lookback).
struct KvCache {
  // A matrix that a layer does not need has no columns.
  struct Layer {
    // In the main pool, with one row for every `tokens_per_row` tokens.
    Matrix k;
    Matrix v;
    Matrix index_keys;
    int tokens_per_row = 1;
    // In the window pool.
    Matrix recent;
    Matrix unpooled;  // the compressors' values and gates
  };

  struct Size {
    int block_size = 0;
    int tokens = 0;
    int window_tokens = 0;
  };

  struct BlockBytes {
    int64_t main = 0;
    int64_t window = 0;
  };

  static BlockBytes BytesOfBlock(const ModelConfig& config, Precision precision, int block_size);
  static absl::StatusOr<KvCache> Make(Backend& backend, const ModelConfig& config,
                                      Precision precision, Size size);

  std::vector<Layer> layers;
  Arena memory;
};

}  // namespace lockstep
