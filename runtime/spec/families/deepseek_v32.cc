// DeepSeek-V3.2: DeepSeek-V3 with DSA. Every layer has an indexer, whose RoPE is not interleaved.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"

namespace lockstep::families::deepseek_v32 {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {.max_positions = 163840});
  Mla mla = ReadMla(json, spec);
  ReadDsa(json, mla).interleaved_rope = false;
  SetMixers(mla, spec);
  const auto read_moe = [&] {
    return ReadSigmoidMoe(json, {.num_groups = 8, .top_groups = 4, .scale = 2.5});
  };
  ReadFfns(json, ReadMoeLayers(json, 3, spec), read_moe, spec);
  spec.names.mtp = MtpLayout::kNextLayer;
  return spec;
}

}  // namespace

extern const Family kFamily = {"DeepseekV32ForCausalLM", Read, kGenericTokenizer};

}  // namespace lockstep::families::deepseek_v32
