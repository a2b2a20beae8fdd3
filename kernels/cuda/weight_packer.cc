#include <vector>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/parts.h"
#include "kernels/cuda/quantized_layout.h"

namespace lockstep::cuda {
namespace {

// MXFP4's scales as E8M0.
std::vector<uint8_t> ExponentsOf(const QuantizedLayout& layout, const float* scales) {
  const size_t stride = layout.ScaleRowBytes();
  const int cols = layout.blocks.ScaleCols(layout.cols);
  std::vector<uint8_t> exponents(layout.rows * stride);
  for (int row = 0; row < layout.rows; ++row) {
    for (int col = 0; col < cols; ++col) {
      exponents[row * stride + col] = static_cast<uint8_t>(BitsOf(*scales++) >> 23);
    }
  }
  return exponents;
}

class CudaPacker final : public WeightPacker {
 public:
  CudaPacker(Device& device, Stream& stream) : device_(device), stream_(stream) {}

  // Row-major already suits cp.async and ldmatrix, so packing changes nothing.
  int64_t PackedSize(int rows, int cols) const override { return int64_t{rows} * cols; }
  void WriteWeight(const Weight& weight, int group, int first_row, const Matrix& host) override {
    device_.Upload(weight.Group(group).Address(first_row), host.data,
                   PackedSize(host.rows, host.cols) * SizeOf(host.dtype));
  }
  void FillWeight(const Weight& weight, int group, int first_row, int rows,
                  const UniformNoise& noise) override {
    Fill(stream_, weight.Group(group).Rows(first_row, rows), noise);
  }

  int64_t QuantizedSize(int rows, int cols, Quantization quantization) const override {
    return QuantizedLayout{rows, cols, quantization}.Bytes() / SizeOf(DType::kBf16);
  }
  void WriteCodes(const Weight& weight, int group, int first_row, int rows,
                  const uint8_t* codes) override {
    const QuantizedLayout layout = QuantizedLayout::Of(weight);
    char* to = static_cast<char*>(weight.GroupData(group)) + layout.CodeRow(first_row);
    device_.Upload(to, codes, layout.CodeRow(rows));
    ArrangeCodes(stream_, layout.blocks.encoding, to, rows, layout.blocks.CodeBytes(weight.cols));
  }
  void WriteScales(const Weight& weight, int group, const float* scales) override {
    const QuantizedLayout layout = QuantizedLayout::Of(weight);
    char* to = static_cast<char*>(weight.GroupData(group)) + layout.ScaleRow(0);
    const auto bytes =
        static_cast<size_t>(layout.blocks.ScaleRows(weight.rows)) * layout.ScaleRowBytes();
    if (layout.blocks.encoding == Encoding::kE4m3) return device_.Upload(to, scales, bytes);
    device_.Upload(to, ExponentsOf(layout, scales).data(), bytes);
  }

 private:
  Device& device_;
  Stream& stream_;
};

}  // namespace

std::unique_ptr<WeightPacker> MakeWeightPacker(Device& device, Stream& stream) {
  return std::make_unique<CudaPacker>(device, stream);
}

}  // namespace lockstep::cuda
