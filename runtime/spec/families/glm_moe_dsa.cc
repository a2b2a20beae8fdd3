// GLM-5: MLA with DSA, where a layer may share an earlier layer's selection.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"

namespace lockstep::families::glm_moe_dsa {
namespace {

// 1 for a layer with an indexer of its own.
std::vector<int> ReadIndexerTypes(const Config& json, const ModelSpec& spec) {
  constexpr const char* kPattern = "index_topk_pattern";
  if (json.Has("indexer_types") || (json.Has(kPattern) && !json.IsText(kPattern))) {
    return KindsOfLayers(json, json.Has("indexer_types") ? "indexer_types" : kPattern,
                         {"shared", "full"}, spec);
  }
  if (json.Has(kPattern)) {
    std::vector<std::string> letters;
    for (const char letter : json.Text(kPattern)) letters.emplace_back(1, letter);
    return KindsOfLayers(json, kPattern, letters, {"S", "F"}, spec);
  }
  const int period = std::max(json.Count("index_topk_freq", 1), 1);
  const int offset = json.Count("index_skip_topk_offset", 2);
  std::vector<int> full(spec.layers.size());
  for (int i = 0; i < spec.num_layers(); ++i) {
    full[i] = std::max(i - offset + 1, 0) % period == 0 ? 1 : 0;
  }
  return full;
}

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {.max_positions = 202752, .norm_epsilon = 1e-5});
  Mla indexing = ReadMla(json, spec);
  ReadDsa(json, indexing);
  Mla sharing = indexing;
  sharing.indexer.reset();
  const std::vector<int> full = ReadIndexerTypes(json, spec);
  for (int i = 0; i < spec.num_layers(); ++i) {
    spec.layers[i].mixer = full[i] == 1 ? indexing : sharing;
  }
  if (full[0] == 0) json.Refuse("indexer_types", "the first layer has no selection to share");

  const auto read_moe = [&] { return ReadSigmoidMoe(json, {.scale = 2.5}); };
  ReadFfns(json, ReadMoeLayers(json, 3, spec), read_moe, spec);
  spec.names.mtp = MtpLayout::kNextLayer;
  return spec;
}

}  // namespace

extern const Family kFamily = {"GlmMoeDsaForCausalLM", Read};

}  // namespace lockstep::families::glm_moe_dsa
