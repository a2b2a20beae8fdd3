#include "kernels/check/quantized_noise.h"

#include <algorithm>

namespace lockstep::check {
namespace {

// The counts are odd, so that each meets the rows of small codes.
float ExtremeScale(Encoding encoding, int turn) {
  constexpr uint8_t kBytes[] = {0, 1, 2, 3, 9, 128, 129, 130, 200, 252, 253, 254, 255};
  constexpr float kFloats[] = {0,        1e-45f, 1e-39f, 0x1p-126f, 3e-36f, -0.37f,
                               255.9f,   256,    -0.0f,  0x1p9f,    1e20f,  1e35f,
                               0x1p120f, 3e38f,  1e-42f, kInfinity, NAN};
  return encoding == Encoding::kE2m1 ? E8m0ToFloat(kBytes[turn % std::size(kBytes)])
                                     : kFloats[turn % std::size(kFloats)];
}

}  // namespace

QuantizedNoise QuantizedNoise::WithoutTinyScales() const {
  QuantizedNoise noise = *this;
  noise.least_scale_ = 0x1p-64f;
  return noise;
}

uint8_t QuantizedNoise::Byte(int row, int index) const {
  const auto byte = static_cast<uint8_t>(Hash(seed_, row, index));
  const bool fp8 = shape_.quantization.encoding == Encoding::kE4m3;
  if (row % 4 == 3) return byte & (fp8 ? 0x8f : 0xbb);
  if (!fp8) return byte;
  if (row % 32 == 13 && index == row * 7 % shape_.cols) return byte | 0x7f;
  return (byte & 0x7f) == 0x7f ? byte - 1 : byte;
}

float QuantizedNoise::Scale(int block_row, int block_col) const {
  const Encoding encoding = shape_.quantization.encoding;
  const uint64_t bits = Hash(~seed_, block_row, block_col);
  // Most rows have one scale throughout, since an ordinary one would drown a tiny one.
  if (scales_ == Scales::kExtreme && (block_row % 5 != 4 || bits % 2 == 0)) {
    const float extreme = ExtremeScale(encoding, block_row);
    const bool tiny = extreme != 0 && std::abs(extreme) < least_scale_;
    if (!tiny) return extreme;
  }
  // The outputs of a GEMM come out near 1.
  const int exponent = (encoding == Encoding::kE4m3 ? -7 : -2) - std::ilogb(shape_.cols) / 2;
  const float power = std::ldexp(1.0f, exponent + static_cast<int>((bits >> 8) % 3));
  if (scales_ != Scales::kArbitrary) return power;
  if (bits % 2 == 0) return power * FloatOf(0x3f800000u | static_cast<uint32_t>(bits >> 41));
  // Some codes then round to a tie between two bf16 values, which one rounding alone would miss.
  const float tie = FloatOf(0x3f808000u | (static_cast<uint32_t>(bits >> 41) & 0x7f0000u));
  return power * tie / (1.125f + static_cast<float>((bits >> 16) % 7) / 8);
}

float QuantizedNoise::operator()(int row, int col) const {
  const Quantization& blocks = shape_.quantization;
  const int per_byte = blocks.encoding == Encoding::kE2m1 ? 2 : 1;
  const uint8_t byte = Byte(row, col / per_byte);
  const int block_row =
      row / shape_.rows * blocks.ScaleRows(shape_.rows) + row % shape_.rows / blocks.block_rows;
  return ToFloat(Dequantize(blocks.encoding, &byte, col % per_byte,
                            Scale(block_row, col / blocks.block_cols)));
}

void QuantizedNoise::Write(Backend& backend, const Weight& weight, int group) const {
  const Quantization& blocks = shape_.quantization;
  const auto write_scales = [&] {
    const int rows = blocks.ScaleRows(shape_.rows), cols = blocks.ScaleCols(shape_.cols);
    std::vector<float> scales(static_cast<size_t>(rows) * cols);
    for (int i = 0; i < rows * cols; ++i) scales[i] = Scale(group * rows + i / cols, i % cols);
    backend.packer().WriteScales(weight, group, scales.data());
  };
  const auto write_codes = [&](int first, int end) {
    if (first == end) return;
    const int bytes = blocks.CodeBytes(shape_.cols);
    std::vector<uint8_t> codes(static_cast<size_t>(end - first) * bytes);
    for (int i = 0; i < std::ssize(codes); ++i) {
      codes[i] = Byte(group * shape_.rows + first + i / bytes, i % bytes);
    }
    backend.packer().WriteCodes(weight, group, first, end - first, codes.data());
  };
  const int cut = shape_.rows / 3 + 1;
  const uint64_t turn = (seed_ + group + shape_.rows / 16) % 3;
  if (turn == 0) write_scales();
  write_codes(cut, shape_.rows);
  write_codes(0, 1);
  if (turn == 1) write_scales();
  write_codes(1, cut);
  if (turn == 2) write_scales();
}

Weight QuantizedNoise::Make(Rig& rig, bool rewrite) const {
  Weight weight = shape_;
  weight.group_stride =
      rig.backend().packer().QuantizedSize(weight.rows, weight.cols, weight.quantization);
  weight.data = rig.OutputArray<Bf16>(static_cast<int>(weight.groups * weight.group_stride));
  const QuantizedNoise earlier(
      shape_, scales_ == Scales::kExtreme ? Scales::kPowersOfTwo : Scales::kExtreme, seed_ + 100);
  for (int group = weight.groups - 1; group >= 0; --group) {
    if (rewrite) earlier.Write(rig.backend(), weight, group);
    Write(rig.backend(), weight, group);
  }
  return weight;
}

}  // namespace lockstep::check
