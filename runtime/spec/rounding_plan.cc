#include "runtime/spec/rounding_plan.h"

namespace lockstep {

RoundingPlan ResolveRounding(const ModelSpec& spec, Precision precision) {
  const auto dtype = [&](bool fp32) { return fp32 ? DType::kF32 : precision.dtype; };
  // DeepSeek-V4 always rotates in fp32, and only its table has a choice.
  const bool always_fp32 = std::ranges::all_of(spec.layers, &LayerSpec::Find<CompressedAttention>);
  const auto rope = [&](bool fp32) {
    return RoundingPlan::Rope{fp32 || always_fp32, !fp32 && always_fp32};
  };
  const Moe* moe = spec.First<Moe>();
  // MLA's rotary key passes through no norm.
  const bool key_fp32 =
      precision.high_precision_norm && !std::ranges::all_of(spec.layers, &LayerSpec::Find<Mla>);
  return {.activations = precision.dtype,
          .router_logits = dtype(precision.moe_gate_fp32),
          .routing_weights = dtype(precision.moe_gate_fp32 || (moe && moe->router_is_fp32)),
          .logits = dtype(precision.lm_head_fp32),
          .norm_high_precision = spec.final_norm.form != NormForm::kRoundsTwice,
          .qk_norm_high_precision = precision.high_precision_norm,
          .rope = rope(precision.rope_fp32),
          .unrotated_key = dtype(key_fp32),
          .key_rope = rope(precision.rope_fp32 || key_fp32)};
}

}  // namespace lockstep
