// The parts of a config.json that several families share. Errors go to the Config's status.
#pragma once

#include <optional>
#include <string>

#include "loaders/config.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

// Those of the family's class in transformers.
struct DecoderDefaults {
  int max_positions = 2048;
  double norm_epsilon = 1e-6;
  std::optional<int> head_dim;            // nothing: hidden_size / num_attention_heads
  std::optional<double> rotary_fraction;  // nothing: the family always rotates the whole head
  bool kv_heads_required = false;
};

// For a size that tables are built from before the weights can show it to be wrong.
int SmallSize(const Config& json, const std::string& key, std::optional<int> fallback = {});

// What every decoder has, whatever its attention.
ModelConfig ReadTrunk(const Config& json, const DecoderDefaults& defaults);
// That, and grouped-query attention.
ModelConfig ReadDecoder(const Config& json, const DecoderDefaults& defaults);

// Makes mixtures of the layers from first_k_dense_replace on.
void ReadDenseFirst(const Config& json, int fallback, ModelConfig& config);
// Reads the widths that the kinds of layer in `config` need.
void ReadFeedForward(const Config& json, const std::string& expert_width_key, ModelConfig& config);
// That, with DeepSeek-V3's router and shared experts. `defaults` has the groups and the scale.
void ReadSigmoidMixture(const Config& json, const RoutingRule& defaults, ModelConfig& config);

}  // namespace lockstep
