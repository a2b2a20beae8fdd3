// Cases for the tiles and paths that the CUDA backend chooses by shape and by GPU, beyond those
// that the conformance suite happens to reach.
#pragma once

#include <string>
#include <vector>

#include "kernels/check/cases.h"

namespace lockstep::check {

struct Path {
  std::string kernel;       // the launch that each case reaches...
  int multiprocessors = 0;  // ...on a GPU with this many
  std::vector<OpCase> cases;
};

// Small enough for the emulator.
std::vector<Path> SmallPaths();

// SwiGLU of every finite bf16 gate, with an `up` of 1 if `plain`. With large tiles it takes
// wgmma's, whose epilogue has a division of its own.
OpCase EveryGateCase(bool plain);

// More wgmma tiles than an H100 has SMs, of every height and for every format of weights.
std::vector<OpCase> ManyExpertCases();

// Shapes that reach every tile on a GPU with 80 to 150 SMs.
std::vector<OpCase> FullGpuCases();

// The ops of Qwen3.5, Qwen3-Next and gpt-oss at their real widths, with as many rows as the
// reference can compute whole.
std::vector<OpCase> RealRecurrenceCases();
std::vector<OpCase> RealAttentionCases();
std::vector<OpCase> RealExpertCases();

}  // namespace lockstep::check
