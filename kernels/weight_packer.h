// Writes weights in the layout that one backend's GEMMs read fastest. Only that backend may read
// them, and the writes are ordered with its ops.
#pragma once

#include <cstdint>

#include "kernels/uniform_noise.h"
#include "kernels/views.h"

namespace lockstep {

class WeightPacker {
 public:
  virtual ~WeightPacker() = default;

  // The elements that one packed matrix takes: a packed Weight's group_stride.
  virtual int64_t PackedSize(int rows, int cols) const = 0;
  // Writes dense host rows, of the weight's type, into one matrix of a packed weight from
  // `first_row` on. Rows may arrive in any pieces and order, and may be written again.
  virtual void WriteWeight(const Weight& weight, int group, int first_row, const Matrix& host) = 0;
  // The same for rows of noise. By default the host makes them, and calls WriteWeight.
  virtual void FillWeight(const Weight& weight, int group, int first_row, int rows,
                          const UniformNoise& noise);

  // PackedSize and WriteWeight for a quantised weight. `codes` is [rows, CodeBytes], and `scales`
  // is the whole matrix's [ScaleRows, ScaleCols]. Both are the host's, and either may come first.
  virtual int64_t QuantizedSize(int rows, int cols, Quantization quantization) const = 0;
  virtual void WriteCodes(const Weight& weight, int group, int first_row, int rows,
                          const uint8_t* codes) = 0;
  virtual void WriteScales(const Weight& weight, int group, const float* scales) = 0;
};

}  // namespace lockstep
