// The specification of every op, as short scalar code. Other backends must give its bits.
#pragma once

#include <vector>

#include "kernels/backend.h"
#include "kernels/host_device.h"

namespace lockstep {

class ReferenceOps : public Ops {
 public:
  // `arithmetic` is that of bf16 dot products, and is not kUnknown. fp32 ones are always kFma.
  explicit ReferenceOps(Arithmetic arithmetic) : arithmetic_(arithmetic) {}

#define LS_DECLARE(Name) void Name(const Name##Args& args) override;
  LS_FOR_EACH_PLAIN_OP(LS_DECLARE)
#undef LS_DECLARE

 private:
  Arithmetic arithmetic_;
};

// Its layouts are row-major.
class ReferencePacker : public WeightPacker {
 public:
  int64_t PackedSize(int rows, int cols) const override { return int64_t{rows} * cols; }
  void WriteWeight(const Weight& weight, int group, int first_row, const Matrix& host) override;
  int64_t QuantizedSize(int rows, int cols, Quantization quantization) const override;
  void WriteCodes(const Weight& weight, int group, int first_row, int rows,
                  const uint8_t* codes) override;
  void WriteScales(const Weight& weight, int group, const float* scales) override;

  // The values that one matrix of a quantised weight stands for, row-major.
  static std::vector<Bf16> Dequantized(const Weight& weight, int group);
};

class ReferenceBackend : public Backend {
 public:
  explicit ReferenceBackend(Arithmetic arithmetic);
};

}  // namespace lockstep
