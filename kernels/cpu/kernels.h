// One target's kernels. kernels/ops.h and kernels/weight_packer.h say what each does.
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/ops.h"

namespace lockstep::cpu::LS_TARGET {

// A CPU pays nothing for a launch, so it fuses only the op whose parts would leave threads idle.
#define LS_FOR_EACH_CPU_OP(OP) LS_FOR_EACH_PLAIN_OP(OP) OP(BlockMatMul)

#define LS_DECLARE(Name) void Name(Context& context, const Name##Args& args);
LS_FOR_EACH_CPU_OP(LS_DECLARE)
#undef LS_DECLARE

// dot_timing.cc: DotChoice::least_rows for this CPU.
int MeasureLeastDotRows(DotModel model);

// weights.cc
int64_t PackedSize(int rows, int cols);
void WriteWeight(Context& context, const Weight& weight, int group, int first_row,
                 const Matrix& host);

// quantized_weights.cc
int64_t QuantizedSize(int rows, int cols, Quantization quantization);
void WriteCodes(Context& context, const Weight& weight, int group, int first_row, int rows,
                const uint8_t* codes);
void WriteScales(Context& context, const Weight& weight, int group, const float* scales);

}  // namespace lockstep::cpu::LS_TARGET
