// DeepSeek-V3: MLA, and a sigmoid router with groups of experts.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"

namespace lockstep::families::deepseek_v3 {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {.max_positions = 4096});
  Mla mla = ReadMla(json, spec);
  mla.interleaved_rope = json.Flag("rope_interleave", true);
  SetMixers(mla, spec);
  const auto read_moe = [&] {
    return ReadSigmoidMoe(json, {.num_groups = 8, .top_groups = 4, .scale = 2.5});
  };
  ReadFfns(json, MoeLayersFrom(json.Count("first_k_dense_replace", 3), spec), read_moe, spec);
  spec.names.mtp = MtpLayout::kNextLayer;
  return spec;
}

}  // namespace

extern const Family kFamily = {"DeepseekV3ForCausalLM", Read, kGenericTokenizer};

}  // namespace lockstep::families::deepseek_v3
