#pragma once

#include "kernels/views.h"

namespace lockstep {

// Where the forward pass rounds. docs/precision.md gives the formulas.
struct Precision {
  DType dtype = DType::kBf16;  // of activations and weights
  bool moe_gate_fp32 = false;
  bool rope_fp32 = false;
  bool high_precision_norm = false;
  bool lm_head_fp32 = false;

  DType gate_dtype() const { return moe_gate_fp32 ? DType::kF32 : dtype; }
  // Of a key between its projection and its rotation.
  DType kv_dtype() const { return high_precision_norm ? DType::kF32 : dtype; }
  DType logits_dtype() const { return lm_head_fp32 ? DType::kF32 : dtype; }
  const char* dtype_name() const { return dtype == DType::kBf16 ? "bfloat16" : "float32"; }
};

}  // namespace lockstep
