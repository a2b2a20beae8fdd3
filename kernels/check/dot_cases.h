// GEMMs that hold a CPU's bf16 dot instruction to the bits of fused multiply-adds.
#pragma once

#include <vector>

#include "kernels/check/op_case.h"

namespace lockstep::check {

struct DotSpec {
  const char* name = "";
  Values x;
  Values weight;
  int inputs = 38;
  bool packed = true;
  int rows = 13;
  int outputs = 35;
};

// A bf16 MatMul of those values, to fp32.
OpCase DotCase(const DotSpec& spec);

// Random signs and fractions, with exponents from `least` to `greatest`.
Values WithExponents(uint64_t seed, int least, int greatest);

// Their values lie within the range that the instruction is used for, and reach its ends.
std::vector<OpCase> DotCases();

}  // namespace lockstep::check
