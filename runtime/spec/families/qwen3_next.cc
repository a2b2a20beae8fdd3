// Qwen3-Next: the layers of Qwen3.5, with DeltaNet's projections fused by key head.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"
#include "runtime/spec/read_qwen.h"

namespace lockstep::families::qwen3_next {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadQwenHybrid(json);
  const auto read_moe = [&] {
    Moe moe = ReadQwenHybridMoe(json);
    moe.rule.normalize = json.Flag("norm_topk_prob", true);
    return moe;
  };
  ReadFfns(json, ReadSparseLayers(json, spec), read_moe, spec);
  spec.names.fused_by_key_head = true;
  return spec;
}

}  // namespace

extern const Family kFamily = {"Qwen3NextForCausalLM", Read, {"Qwen2Tokenizer"}};

}  // namespace lockstep::families::qwen3_next
