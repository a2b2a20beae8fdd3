// A model's GEMMs at their real sizes. The reference would take hours over all the outputs, so the
// operands are noise that the device makes and the host can compute, and a sample is recomputed.
#pragma once

#include <string>
#include <vector>

#include "kernels/backend.h"

namespace lockstep::check {

struct MoeShape {
  int hidden = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int experts = 0;
  int top_k = 0;
  int expert_width = 0;
  int vocabulary = 0;
  bool attention_gate = false;  // which the projection of q, k and v gives too
  // Of Gated DeltaNet's two projections, or 0.
  int delta_outputs = 0;
  int delta_values = 0;
};

// Qwen3-30B-A3B.
MoeShape Qwen3MoeShape();
inline constexpr MoeShape kQwen35Shape{2048, 16,     2,    256,   256, 8,
                                       512,  248320, true, 12352, 4096};  // 35B-A3B
inline constexpr MoeShape kQwen3NextShape{2048, 16,     2,    256,   512, 10,
                                          512,  151936, true, 12352, 4096};
inline constexpr MoeShape kGptOssShape{2880, 64, 8, 64, 32, 4, 2880, 201088};  // 20b
// For the emulator. With 70 tokens, every GEMM still has more outputs than are sampled.
inline constexpr MoeShape kSmallMoeShape{128, 4, 1, 64, 6, 2, 48, 600};

inline constexpr int kSampledOutputs = 4096;

// Runs each of the model's GEMMs for each count of tokens, to bf16 as the model does
// and to fp32, which keeps the accumulators. Returns a line for each in which a sampled output
// lacks the reference's bits. The sample has the corners, some of each edge, and each expert's
// first and last row. A device fault ends the run.
std::vector<std::string> WrongGemms(Backend& backend, Arithmetic arithmetic, const MoeShape& model,
                                    const std::vector<int>& token_counts);

}  // namespace lockstep::check
