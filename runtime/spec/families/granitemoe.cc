// Granite MoE: GQA, a softmax router, and four multipliers.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"

namespace lockstep::families::granitemoe {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {});
  Gqa gqa = ReadGqa(json, {}, spec);
  Moe moe = ReadMoe(json, "num_local_experts", "intermediate_size");
  moe.rule.normalize = true;
  gqa.scale = json.Positive("attention_multiplier", 1);
  SetMixers(gqa, spec);
  SetFfns(moe, spec);
  spec.embedding_multiplier = json.Positive("embedding_multiplier", 1);
  spec.residual_multiplier = json.Positive("residual_multiplier", 1);
  spec.logits_divisor = json.Positive("logits_scaling", 1);
  spec.names = {
      .router = {"block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"},
      .gate_up = {"block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"},
      .down = {"block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"},
      .per_expert = false};
  return spec;
}

}  // namespace

extern const Family kFamily = {"GraniteMoeForCausalLM", Read, kGenericTokenizer};

}  // namespace lockstep::families::granitemoe
