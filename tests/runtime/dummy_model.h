#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "runtime/executor/model.h"

namespace lockstep {

// Two layers of experts over 50 tokens, with 64 positions.
inline constexpr const char* kTinyConfig = R"({
  "model_type": "qwen3_moe", "vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2,
  "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_experts": 4,
  "num_experts_per_tok": 2, "moe_intermediate_size": 16, "max_position_embeddings": 64})";

inline std::unique_ptr<Model> DummyModel(
    std::unique_ptr<Backend> backend, ModelOptions options, const char* config = kTinyConfig,
    const LoadProgress& progress = [](int64_t, int64_t) {}) {
  const std::filesystem::path folder = testing::TempDir() + "dummy" + std::to_string(getpid());
  create_directories(folder);
  std::ofstream(folder / "config.json") << config;
  options.dummy_weights = true;
  ModelFiles files = ModelFiles::Open(folder, options).value();
  remove_all(folder);
  return Model::Load(std::move(files), std::move(backend), options, progress).value();
}

}  // namespace lockstep
