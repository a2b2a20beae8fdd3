// The parts of a config.json that several families share. Errors go to the Config's status.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "loaders/config.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

// For a size that tables are built from before the weights can show it to be wrong.
int SmallSize(const Config& json, const std::string& key, std::optional<int> fallback = {});

// For each layer, the place among `kinds` of its entry in `list`, which is the value of `key`.
// Entries past the last layer belong to MTP.
template <typename T>
std::vector<int> KindsOfLayers(const Config& json, const std::string& key,
                               const std::vector<T>& list, const std::vector<T>& kinds,
                               const ModelSpec& spec) {
  if (list.size() < spec.layers.size()) json.Refuse(key, "it needs an entry for each layer");
  std::vector<int> places(spec.layers.size());
  for (size_t i = 0; i < std::min(places.size(), list.size()); ++i) {
    const auto kind = std::ranges::find(kinds, list[i]);
    if (kind == kinds.end()) {
      json.Refuse(key, "the supported entries are " + absl::StrJoin(kinds, ", "));
      break;
    }
    places[i] = static_cast<int>(kind - kinds.begin());
  }
  return places;
}

// The same for the list of texts under `key`.
std::vector<int> KindsOfLayers(const Config& json, const std::string& key,
                               const std::vector<std::string>& kinds, const ModelSpec& spec);

struct TrunkDefaults {
  int max_positions = 2048;
  double norm_epsilon = 1e-6;
  NormForm norm_form = NormForm::kRoundsTwice;
};

// What every decoder has. The layers' mixers and FFNs are left to be set.
ModelSpec ReadTrunk(const Config& json, const TrunkDefaults& defaults);

// Adds a RoPE table, and takes in the context that it stretches to.
void AddRope(RopeSpec rope, ModelSpec& spec);

// Gives every layer that mixer.
void SetMixers(const LayerSpec::Mixer& mixer, ModelSpec& spec);

struct GqaDefaults {
  std::optional<int> head_dim;            // nothing: hidden_size / num_attention_heads
  std::optional<double> rotary_fraction;  // nothing: the family always rotates the whole head
  bool kv_heads_required = false;
  double rope_theta = kUsualRopeTheta;
};

// These two also add the mixer's RoPE table to `spec`.
Gqa ReadGqa(const Config& json, const GqaDefaults& defaults, ModelSpec& spec);
Mla ReadMla(const Config& json, ModelSpec& spec);

IndexerSpec ReadIndexer(const Config& json, int default_top_k, int rotary_dim);
// Gives MLA its indexer, and returns it.
IndexerSpec& ReadDsa(const Config& json, Mla& mla);

Mlp ReadMlp(const Config& json);
// With a softmax router, and no shared expert. `experts_key` is the family's own of three
// spellings.
Moe ReadMoe(const Config& json, const std::string& experts_key, const std::string& width_key);
// With DeepSeek-V3's router and shared experts. `defaults` has the groups and the scale.
Moe ReadSigmoidMoe(const Config& json, const RoutingRule& defaults);

// Whether each layer is an MoE layer: all from `first` on, or as mlp_layer_types lists them.
std::vector<int> MoeLayersFrom(int first, const ModelSpec& spec);
std::vector<int> ReadMlpLayerTypes(const Config& json, const ModelSpec& spec);
// By that list if there is one, and otherwise from first_k_dense_replace on.
std::vector<int> ReadMoeLayers(const Config& json, int default_dense, const ModelSpec& spec);

// Gives each layer an MLP or the result of `read_moe`. Keys that no layer needs may be absent.
void ReadFfns(const Config& json, const std::vector<int>& is_moe,
              const std::function<Moe()>& read_moe, ModelSpec& spec);

// Gives every layer that FFN.
void SetFfns(const LayerSpec::Ffn& ffn, ModelSpec& spec);

}  // namespace lockstep
