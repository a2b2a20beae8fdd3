// What the forward pass needs to know of a model, whatever its family.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "runtime/spec/quantization_config.h"
#include "runtime/spec/rope.h"

namespace lockstep {

inline constexpr int kMaxExperts = 1 << 16;  // in a layer

// The name of a mixture's tensor under "model.layers.N.", in each spelling that is accepted.
struct MoeNames {
  std::vector<std::string> router = {"mlp.gate.weight"};
  std::vector<std::string> gate_up = {"mlp.experts.gate_up_proj"};  // [experts, 2 width, hidden]
  std::vector<std::string> down = {"mlp.experts.down_proj"};        // [experts, hidden, width]
  bool per_expert = true;  // also "mlp.experts.E.gate_proj.weight" and so on
};

struct MoeConfig {
  int experts = 0;
  int width = 0;
  int shared_width = 0;  // 0: no shared expert
  RoutingRule rule;
  // True where transformers computes the whole router in fp32, whatever the model's type.
  bool router_is_fp32 = false;
  std::vector<bool> layer_is_hashed;  // by layer, or empty: the token's id chooses its experts
  MoeNames names;
  // For messages: the keys of config.json that gave `experts` and `width`.
  std::string experts_key;
  std::string width_key;
};

// How a model attends. Each has a file of that name.
enum class Mechanism : uint8_t { kGrouped, kLatent, kWindowed };

// What a layer of latent or windowed attention reads of the whole past.
struct Reach {
  int ratio = 0;         // tokens to an entry; 0: nothing but the window
  bool indexes = false;  // it selects entries, where others take the last selection, or all
};

struct IndexerConfig {
  int heads = 0;
  int dim = 0;
  int top_k = 0;  // 0: no layer indexes
};

// A head of q is its plain channels and then the rotary ones.
struct LatentConfig {
  static constexpr float kNormEpsilon = 1e-6f;  // as in transformers, whatever the config says

  int kv_rank = 0;
  int plain_dim = 0;
  int value_dim = 0;
  bool adjacent_rope = true;
};

struct WindowedConfig {
  int window = 0;
  int output_groups = 0;
  int output_rank = 0;         // of each group
  RopeConfig compressed_rope;  // for all of a layer that has entries
};

struct ModelConfig {
  std::string model_type;
  int vocab_size = 0;
  int hidden_size = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  std::vector<int32_t> eos_token_ids;

  Mechanism mechanism = Mechanism::kGrouped;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  float attention_scale = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;  // there is an RMSNorm on the way to q and k
  RopeConfig rope;

  // For the other mechanisms.
  int q_rank = 0;            // 0: q is projected in one step
  std::vector<Reach> reach;  // one entry a layer
  IndexerConfig indexer;
  LatentConfig latent;
  WindowedConfig windowed;

  HyperConnectionRule streams;  // without streams, the residual is a plain sum

  std::vector<bool> layer_is_moe;  // one entry a layer
  int prediction_layers = 0;       // that may follow those in a checkpoint, and are not served
  int dense_width = 0;             // 0 if no layer is dense
  bool dense_bias = false;
  float swiglu_limit = kInfinity;
  MoeConfig moe;
  QuantizationConfig quantization;

  float embedding_multiplier = 1;
  float residual_multiplier = 1;
  float logits_divisor = 1;

  int layers() const { return static_cast<int>(layer_is_moe.size()); }
  int moe_layers() const { return std::count(layer_is_moe.begin(), layer_is_moe.end(), true); }
  int routes_per_token() const { return moe_layers() * moe.rule.top_k; }
  int q_width() const { return heads * head_dim; }
  int kv_width() const { return kv_heads * head_dim; }
  int latent_width() const { return latent.kv_rank + rope.rotary_dim(); }
  bool compresses(int layer) const {
    return mechanism == Mechanism::kWindowed && reach[layer].ratio > 0;
  }
  // Of a windowed layer's values and gates before they are pooled. Indexed runs overlap.
  int unpooled_width(int layer) const {
    return reach[layer].indexes ? 4 * (head_dim + indexer.dim)
                                : (reach[layer].ratio > 0 ? 2 * head_dim : 0);
  }
  // How many earlier tokens' rows of the window pool a token may read.
  int lookback() const;
};

absl::StatusOr<ModelConfig> MapModelConfig(const Config& json);
// Reads config.json, and the end-of-sequence ids of generation_config.json if there is one.
absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& folder);

// Refuses, by its key in config.json, a size that the backend's ops do not take.
absl::Status CheckShapes(const ModelConfig& config, const Backend& backend);

}  // namespace lockstep
