// Where the forward pass rounds. docs/precision.md gives the formulas.
#pragma once

#include "kernels/views.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

// The precision flags. No layer reads them: they take effect through a RoundingPlan.
struct Precision {
  DType dtype = DType::kBf16;
  bool moe_gate_fp32 = false;
  bool rope_fp32 = false;
  bool high_precision_norm = false;
  bool lm_head_fp32 = false;
};

// What those flags mean for one model.
struct RoundingPlan {
  // As in RopeArgs.
  struct Rope {
    bool fp32 = false;
    bool downcast_table = false;
  };

  DType activations = DType::kBf16;    // and weights
  DType router_logits = DType::kBf16;  // and the router's weight
  DType routing_weights = DType::kBf16;
  DType logits = DType::kBf16;
  bool norm_high_precision = false;     // as in RmsNormArgs, for every norm of the NormSpec
  bool qk_norm_high_precision = false;  // the same for those of q and k, by the flag
  Rope rope;
  // For a key that is normalised and then rotated: its type in between, and its rotation.
  DType unrotated_key = DType::kBf16;
  Rope key_rope;
};

RoundingPlan ResolveRounding(const ModelSpec& spec, Precision precision);

// As --dtype and PyTorch spell it.
inline const char* DTypeName(DType dtype) { return dtype == DType::kBf16 ? "bfloat16" : "float32"; }

}  // namespace lockstep
