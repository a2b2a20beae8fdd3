// GLM-4.5: GQA that rotates half of each head, and DeepSeek-V3's MoE layer.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"

namespace lockstep::families::glm4_moe {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {.max_positions = 131072, .norm_epsilon = 1e-5});
  Gqa gqa = ReadGqa(json, {.rotary_fraction = 0.5, .kv_heads_required = true}, spec);
  gqa.output_bias = false;
  gqa.qk_norm = json.Flag("use_qk_norm", false);
  SetMixers(gqa, spec);
  const auto read_moe = [&] { return ReadSigmoidMoe(json, {}); };
  ReadFfns(json, MoeLayersFrom(json.Count("first_k_dense_replace", 1), spec), read_moe, spec);
  spec.names.mtp = MtpLayout::kNextLayer;
  return spec;
}

}  // namespace

extern const Family kFamily = {"Glm4MoeForCausalLM", Read, kGenericTokenizer};

}  // namespace lockstep::families::glm4_moe
