// What a model computes, layer by layer, whatever its family. It is plain data.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/ops.h"
#include "runtime/spec/quantization_config.h"
#include "runtime/spec/rope.h"
#include "runtime/spec/tensor_names.h"

namespace lockstep {

inline constexpr int kMaxExperts = 1 << 16;  // in a layer

// Grouped-query attention.
struct Gqa {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  float scale = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;      // an RMSNorm on each head of q and k
  int window = 0;            // the keys that a query sees, its own included; 0: all
  bool sinks = false;        // as in AttentionArgs
  bool output_gate = false;  // q_proj also gives a sigmoid gate for each channel of the result
};

// Linear attention by the gated delta rule, after a short convolution of q, k and v.
struct GatedDeltaNet {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int conv_taps = 0;
};

// The lightning indexer of DeepSeek sparse attention (DSA), which selects a query's keys.
struct IndexerSpec {
  int heads = 0;
  int dim = 0;
  int top_k = 0;
  bool interleaved_rope = true;
};

// Multi-head latent attention. A head of q has its rotary channels last.
struct Mla {
  static constexpr float kNormEpsilon = 1e-6f;  // as in transformers, whatever the config says

  int heads = 0;
  int q_lora_rank = 0;  // 0: q is projected in one step
  int kv_lora_rank = 0;
  int qk_nope_head_dim = 0;
  int qk_rope_head_dim = 0;
  int v_head_dim = 0;
  float scale = 0;
  bool interleaved_rope = true;
  // With DSA, the keys that a query attends to. A layer with no indexer of its own takes the
  // selection of the last layer that has one, and must have its top_k.
  int top_k = 0;
  std::optional<IndexerSpec> indexer;

  int qk_head_dim() const { return qk_nope_head_dim + qk_rope_head_dim; }
};

// A sliding window, and cache entries that each compress `ratio` tokens of the whole past. With an
// indexer it is compressed sparse attention (CSA), and without one heavily compressed (HCA).
struct CompressedAttention {
  int heads = 0;
  int head_dim = 0;
  int q_lora_rank = 0;
  int window = 0;
  int output_groups = 0;
  int output_rank = 0;  // of each group
  float scale = 0;
  int ratio = 0;  // 0: nothing but the window
  std::optional<IndexerSpec> indexer;
};

// A SwiGLU network.
struct Mlp {
  int width = 0;
  bool bias = false;
  float swiglu_limit = kInfinity;
};

struct Moe {
  int experts = 0;
  int width = 0;
  int shared_width = 0;      // 0: no shared expert
  bool shared_gate = false;  // a sigmoid of the input scales the shared expert's result
  bool bias = false;         // on the router's logits, and on the routed experts' projections
  float swiglu_limit = kInfinity;
  SwiGluForm swiglu_form = SwiGluForm::kSilu;
  RoutingRule rule;
  bool router_is_fp32 = false;  // transformers computes it so, whatever the model's type
  bool hashed = false;          // the token's id chooses its experts
  // For messages: the keys of config.json that gave `experts`, `width` and `shared_width`.
  std::string experts_key;
  std::string width_key;
  std::string shared_key;

  // Of RouteArgs, which takes part in the choice alone.
  bool has_router_bias() const { return !hashed && rule.scoring != Scoring::kSoftmax; }
};

// With n(x) the normalised input in fp32:
enum class NormForm : uint8_t {
  kRoundsTwice,   // B(weight * B(n(x)))
  kRoundsOnce,    // B(weight * n(x))
  kZeroCentered,  // B((1 + weight) * n(x))
};

// An RMSNorm.
struct NormSpec {
  float epsilon = 0;
  NormForm form = NormForm::kRoundsTwice;  // the same throughout a model
};

struct LayerSpec {
  using Mixer = std::variant<Gqa, Mla, CompressedAttention, GatedDeltaNet>;
  using Ffn = std::variant<Mlp, Moe>;

  Mixer mixer;
  Ffn ffn;
  NormSpec norm;       // before each of the two, and inside the mixer
  int rope_index = 0;  // into ModelSpec::ropes

  // The mixer or the FFN, if it has that type.
  template <typename Part>
  const Part* Find() const {
    if constexpr (std::is_constructible_v<Ffn, Part>) {
      return std::get_if<Part>(&ffn);
    } else {
      return std::get_if<Part>(&mixer);
    }
  }
  // Null if the mixer has none.
  const IndexerSpec* indexer() const;
};

// A multi-token prediction (MTP) head. From the model's output at one position and the token at the
// next, it predicts the token after that. It only drafts, so no result depends on it.
struct MtpSpec {
  LayerSpec layer;                // with full attention, and any experts in the model's RoutesShape
  bool experts_are_kept = false;  // as in QuantizationConfig::layer_is_kept
};

// The shape of a token's routes. All MoE layers have as many experts, and choose as many.
struct RoutesShape {
  int layers = 0;
  int experts = 0;
  int top_k = 0;

  int per_token() const { return layers * top_k; }
};

struct ModelSpec {
  std::string model_type;    // the family's, for people and for finding it
  std::string architecture;  // its class in transformers
  int vocab_size = 0;
  int hidden_size = 0;
  int max_positions = 0;
  bool tied_embeddings = false;
  std::vector<int32_t> eos_token_ids;

  std::vector<LayerSpec> layers;
  std::optional<int> mtp_layers;  // that a checkpoint has beside those, if config.json says
  std::optional<MtpSpec> mtp;     // the first of them, if it is served
  std::vector<RopeSpec> ropes;
  NormSpec final_norm;
  std::optional<HyperConnectionRule> hyper_connections;  // in place of the residual sum
  float embedding_multiplier = 1;
  float residual_multiplier = 1;
  float logits_divisor = 1;

  TensorNames names;
  QuantizationConfig quantization;

  int num_layers() const { return static_cast<int>(layers.size()); }
  // In these three, the index num_layers() stands for the MTP head's layer.
  const LayerSpec& layer(int index) const;
  std::string LayerPrefix(int index) const;  // of the names of its tensors
  bool KeepsExpertsQuantized(int index) const;

  RoutesShape routes() const;
  // Whether some layer has an RMSNorm on the way to q and k.
  bool has_qk_norm() const;

  // The first mixer or FFN of that type, or null.
  template <typename Part>
  const Part* First() const {
    const auto layer = std::ranges::find_if(layers, &LayerSpec::Find<Part>);
    return layer != layers.end() ? layer->template Find<Part>() : nullptr;
  }
};

}  // namespace lockstep
