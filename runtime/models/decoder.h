// The one forward pass: every family, backend, and kind of step.
#pragma once

#include <memory>
#include <optional>

#include "kernels/arena.h"
#include "runtime/models/attention.h"
#include "runtime/models/layers/hyper_connections.h"
#include "runtime/parallel/expert_exchange.h"

namespace lockstep {

// Owns the activations. It issues ops, and only an exchange outside a graph waits for them.
class ForwardPass {
 public:
  // Rows of logits are padded to this, so that each is aligned whatever the vocabulary.
  static constexpr int kLogitsMultiple = 64;

  struct Capacity {
    int tokens = 0;
    int logit_rows = 0;
    int positions = 0;
  };

  // The three references must outlive the pass, as must `exchange`, which is null if all experts
  // are here.
  static absl::StatusOr<std::unique_ptr<ForwardPass>> Make(Backend& backend,
                                                           const ModelConfig& config,
                                                           const Weights& weights,
                                                           Precision precision, Capacity capacity,
                                                           ExpertExchange* exchange);

  // Runs the layers, and adds the batch's keys and values to `cache`.
  void Run(const TokenBatch& batch, const KvCache& cache);

  // The logits of some of the last batch's tokens. They last until the next call.
  Matrix Logits(const int32_t* rows, int count);

  // The experts that the last batch chose, on the device: [MoE layers, tokens, top_k].
  const int32_t* routes() const { return routes_; }

 private:
  // What a sublayer adds to the residual stream, as in AddNormArgs.
  struct Result {
    Matrix dense;
    CombineArgs routed;
  };

  ForwardPass(Ops& ops, const ModelConfig& config, const Weights& weights, Precision precision);

  void LayOut(Arena& arena, Capacity capacity);

  // Each leaves the input of the `next` sublayer in `normed_`.
  void Begin(const TokenBatch& batch, const InputWeights& next);
  void Advance(const Result& result, const InputWeights& next, const Matrix& x);
  void ReadStreams(const InputWeights& next, const Matrix& x);

  Matrix FeedForward(const Matrix& x, const MlpWeights& weights, const RowGroups& groups,
                     const Matrix& out);
  Result MixExperts(const Matrix& x, const MoeWeights& weights, const int32_t* token_ids,
                    int32_t* expert_ids);

  Ops& ops_;
  const ModelConfig& config_;
  const Weights& weights_;
  const Precision precision_;
  ExpertExchange* exchange_ = nullptr;
  std::unique_ptr<Attention> attention_;
  std::optional<HyperConnections> streams_;  // in place of `stream_`

  // Each has room for the largest batch.
  Arena memory_;
  Matrix stream_, normed_, delta_;
  void* inner_ = nullptr;  // of any feed-forward network
  Matrix gate_logits_, expert_rows_;
  int32_t *routes_ = nullptr, *offsets_ = nullptr, *sources_ = nullptr, *slot_rows_ = nullptr;
  float* route_weights_ = nullptr;
  Matrix logits_;
  float *rope_table_ = nullptr, *compressed_rope_table_ = nullptr;
};

}  // namespace lockstep
