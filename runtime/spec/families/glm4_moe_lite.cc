// GLM-4.7-Flash: DeepSeek-V3's layers, with defaults of its own.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"

namespace lockstep::families::glm4_moe_lite {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {.max_positions = 202752, .norm_epsilon = 1e-5});
  Mla mla = ReadMla(json, spec);
  mla.interleaved_rope = json.Flag("rope_interleave", true);
  SetMixers(mla, spec);
  const auto read_moe = [&] { return ReadSigmoidMoe(json, {.scale = 1.8f}); };
  // transformers does not read first_k_dense_replace for this family.
  const bool listed = json.Has("mlp_layer_types");
  ReadFfns(json, listed ? ReadMlpLayerTypes(json, spec) : MoeLayersFrom(1, spec), read_moe, spec);
  spec.names.mtp = MtpLayout::kNextLayer;
  return spec;
}

}  // namespace

extern const Family kFamily = {"Glm4MoeLiteForCausalLM", Read, kGenericTokenizer};

}  // namespace lockstep::families::glm4_moe_lite
