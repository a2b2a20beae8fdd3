// Qwen3-MoE: GQA with q/k norms, and a softmax router.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"
#include "runtime/spec/read_qwen.h"

namespace lockstep::families::qwen3_moe {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {.max_positions = 32768});
  Gqa gqa = ReadGqa(json, {.kv_heads_required = true}, spec);
  gqa.qk_norm = true;
  RefuseSlidingWindows(json);
  SetMixers(gqa, spec);

  const auto read_moe = [&] {
    Moe moe = ReadMoe(json, "num_experts", "moe_intermediate_size");
    moe.rule.normalize = json.Flag("norm_topk_prob", false);
    return moe;
  };
  ReadFfns(json, ReadSparseLayers(json, spec), read_moe, spec);
  return spec;
}

}  // namespace

extern const Family kFamily = {"Qwen3MoeForCausalLM", Read, {"Qwen2Tokenizer"}};

}  // namespace lockstep::families::qwen3_moe
