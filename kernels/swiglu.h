// The activation of an MLP, as every backend computes it.
#pragma once

#include <cstdint>

#include "kernels/views.h"

namespace lockstep {

enum class SwiGluForm : uint8_t {
  kSilu,  // B(B(silu(gate)) * up)
  kOai,   // gpt-oss's: B(B(up + 1) * B(gate * B(sigmoid(B(kOaiAlpha * gate)))))
};

inline constexpr float kOaiAlpha = 1.702f;

// The gate is first held to at most `limit`, and `up` to within it either way. That compares, since
// fminf would turn a NaN into the limit. The last rounding is left to the caller's store.
LS_HOST_DEVICE float SwiGluOf(float gate, float up, float limit, SwiGluForm form, DType dtype) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  if (form == SwiGluForm::kSilu) return RoundTo(dtype, Silu(gate)) * up;
  const float open = RoundTo(dtype, Sigmoid(RoundTo(dtype, kOaiAlpha * gate)));
  return RoundTo(dtype, up + 1.0f) * RoundTo(dtype, gate * open);
}

}  // namespace lockstep
