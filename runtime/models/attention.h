// The attention sublayer, of which each Mechanism has one implementation.
#pragma once

#include <memory>

#include "kernels/arena.h"
#include "runtime/cache/kv_cache.h"
#include "runtime/spec/model_spec.h"
#include "runtime/spec/precision.h"
#include "runtime/weights/weights.h"

namespace lockstep {

// A flat batch of tokens from any number of sequences. The arrays are on the device.
struct TokenBatch {
  int tokens = 0;
  const int32_t* token_ids = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* cache_rows = nullptr;  // where each token's key and value go
  AttentionBatch attention;
  // Rows of the cache to copy, once the batch's own have been written. No row is in both lists.
  int copies = 0;
  const int32_t* copy_from = nullptr;
  const int32_t* copy_to = nullptr;

  const int32_t* first_blocks = nullptr;  // by token, unless attention is grouped
  // What `cache_rows` and `attention.block_table` are in the window pool, if there is one.
  const int32_t* window_rows = nullptr;
  const int32_t* window_block_table = nullptr;

  Places places() const {
    return {positions, first_blocks, attention.block_size, attention.max_keys};
  }
  void CopyWithin(Ops& ops, const Matrix& rows) const {
    ops.CopyRows({copies, rows, copy_from, rows, copy_to});
  }
};

class Attention {
 public:
  // One layer's turn. Layers run in order, since one may use what an earlier one selected.
  struct Turn {
    int layer;
    const LayerWeights& weights;
    const TokenBatch& batch;
    const KvCache::Layer& cache;
    const float* rope_table;
  };

  // The references must outlive it.
  Attention(Ops& ops, const ModelConfig& config, Precision precision)
      : ops_(ops), config_(config), precision_(precision) {}
  virtual ~Attention() = default;

  // Takes the activations for batches of up to `tokens`, and sequences of up to `positions`.
  virtual void LayOut(Arena& arena, int tokens, int positions) = 0;
  // New keys go to the cache and are read from there, so where a chunk begins cannot matter.
  virtual void Run(const Turn& turn, const Matrix& x, const Matrix& out) = 0;

 protected:
  Ops& ops_;
  const ModelConfig& config_;
  const Precision precision_;
};

std::unique_ptr<Attention> MakeGroupedAttention(Ops& ops, const ModelConfig& config,
                                                Precision precision);
std::unique_ptr<Attention> MakeLatentAttention(Ops& ops, const ModelConfig& config,
                                               Precision precision);
std::unique_ptr<Attention> MakeWindowedAttention(Ops& ops, const ModelConfig& config,
                                                 Precision precision);

}  // namespace lockstep
