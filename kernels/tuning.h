// What a backend needs to know to choose its fastest kernels for a model. No choice moves a bit.
#pragma once

#include <climits>
#include <compare>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/gemm_tile.h"
#include "kernels/views.h"

namespace lockstep {

// GEMMs of one shape take the same kernel for the same number of rows.
struct GemmShape {
  enum class Kind : uint8_t { kDense, kExperts, kBlockDiagonal };

  Kind kind = Kind::kDense;
  bool gated = false;
  Encoding encoding = Encoding::kNone;
  int outputs = 0;
  int inputs = 0;

  static GemmShape Of(Kind kind, const Weight& weight, bool gated) {
    return {kind, gated, weight.quantization.encoding, weight.rows, weight.cols};
  }
  auto operator<=>(const GemmShape&) const = default;
  // As logs and --kernel-choices spell it: "5120x2048", "fp8-gated-experts-768x2048".
  std::string Name() const;
};

// A model's GEMMs of one shape.
struct ModelGemms {
  struct Layer {
    Weight weight;
    Weight up;  // of a gated GEMM
  };

  std::vector<Layer> layers;  // with their weights loaded
  bool plain = false;         // whether some have no bias, and a dense bf16 result
  int rows_per_token = 1;
  int max_tokens = 0;  // in one call
  // Unless these are 0, it is ProjectQkv's.
  int head_dim = 0;
  int kv_heads = 0;
};

bool LibraryMayRun(const GemmShape& shape, const ModelGemms& gemms);

// Choices that are given and not measured. docs/cuda.md has their syntax.
struct KernelChoices {
  static constexpr int kAnyAlgorithm = -1;

  // It sets a tile or an algorithm.
  struct Rule {
    std::string gemm;  // a GemmShape's name, or "*"
    int first_rows = 1;
    int last_rows = INT_MAX;
    std::optional<GemmTile> tile;
    std::optional<int> algorithm;  // by its place in cuBLASLt's offer

    // Whether such GEMMs have its kernel, and whether it names them.
    bool Suits(const GemmShape& shape, const ModelGemms& gemms) const;
    bool Covers(const GemmShape& shape, int rows) const;
  };

  std::vector<Rule> rules;      // a later one overrides an earlier one
  std::optional<bool> overlap;  // programmatic dependent launch

  static absl::StatusOr<KernelChoices> Parse(std::string_view text);
  // What Parse reads.
  std::string Text() const;
};

struct TuningRequest {
  std::map<GemmShape, ModelGemms> gemms;
  std::vector<int> token_counts;  // of the steps to choose for, in ascending order
  bool measure = true;            // false: what is not fixed keeps its default
  KernelChoices fixed;
  std::function<void()> progress = [] {};  // called often

  // Those of `token_counts` that the GEMMs can have, and their most.
  std::vector<int> TokenCounts(const ModelGemms& model_gemms) const;
  // Refuses a rule that would change no GEMM at any of its counts.
  absl::Status Check() const;
};

}  // namespace lockstep
