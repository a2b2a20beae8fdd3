#pragma once

#include <memory>

#include "runtime/executor/worker.h"
#include "runtime/spec/read_spec.h"

namespace lockstep {

// Two layers of experts over 50 tokens, with 64 positions.
inline constexpr const char* kTinyConfig = R"({
  "model_type": "qwen3_moe", "vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2,
  "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_experts": 4,
  "num_experts_per_tok": 2, "moe_intermediate_size": 16, "max_position_embeddings": 64})";

inline ModelSpec SpecOf(const char* config) {
  return ParseModelSpec(Config::Parse(config, "config.json").value()).value();
}

// No family has these layers together: one of each mixer, three sliding windows, and both FFNs.
inline ModelSpec HybridSpec() {
  ModelSpec spec = SpecOf(kTinyConfig);
  const IndexerSpec indexer{.heads = 16, .dim = 16, .top_k = 5};
  const Mla mla{2, 16, 16, 16, 16, 16, 0.25f, true, indexer.top_k, indexer};
  const CompressedAttention csa{2, 32, 16, 6, 2, 16, 0.25f, 2, indexer};
  const CompressedAttention hca{2, 32, 16, 3, 2, 16, 0.25f, 12};
  spec.layers.resize(7, spec.layers[0]);
  spec.layers[1].mixer = mla;
  spec.layers[2].mixer = csa;
  spec.layers[3].mixer = Gqa{.heads = 3, .kv_heads = 3, .head_dim = 16, .scale = 0.25f};
  spec.layers[4].mixer = hca;
  spec.layers[5].mixer = GatedDeltaNet{1, 2, 16, 16, 4};
  spec.layers[6].mixer =
      Gqa{.heads = 2, .kv_heads = 1, .head_dim = 16, .scale = 0.25f, .window = 9, .sinks = true};
  spec.layers[1].ffn = Mlp{.width = 32};
  return spec;
}

// Gated DeltaNet before and after attention, whose keys show a wrong state.
inline ModelSpec RecurrentSpec() {
  ModelSpec spec = SpecOf(kTinyConfig);
  spec.layers.resize(3, spec.layers[0]);
  spec.layers[0].mixer = spec.layers[2].mixer = GatedDeltaNet{1, 2, 16, 16, 4};
  return spec;
}

inline std::unique_ptr<Worker> DummyModel(
    std::unique_ptr<Backend> backend, const ModelOptions& options,
    const ModelSpec& spec = SpecOf(kTinyConfig),
    const LoadProgress& progress = [](int64_t, int64_t) {}) {
  return Worker::Load({spec, options.precision}, std::move(backend), options, progress).value();
}

}  // namespace lockstep
