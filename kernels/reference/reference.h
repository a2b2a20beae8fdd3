// The specification of every op, as short scalar code. Other backends must give its bits.
#pragma once

#include "kernels/host_backend.h"

namespace lockstep {

class ReferenceBackend : public HostBackend {
 public:
  // `arithmetic` is that of bf16 dot products, and is not kUnknown. fp32 ones are always kFma.
  explicit ReferenceBackend(Arithmetic arithmetic) : arithmetic_(arithmetic) {}

  std::string Description() const override;
  int64_t PackedSize(int rows, int cols) const override { return int64_t{rows} * cols; }
  void WriteWeight(const Weight& weight, int group, int first_row, const Matrix& host) override;

  // quantized.cc
  int64_t QuantizedSize(int rows, int cols, Quantization quantization) const override;
  void WriteCodes(const Weight& weight, int group, int first_row, int rows,
                  const uint8_t* codes) override;
  void WriteScales(const Weight& weight, int group, const float* scales) override;

  // rowwise.cc
  void Embed(const EmbedArgs& args) override;
  void CopyRows(const CopyRowsArgs& args) override;
  void Scale(const ScaleArgs& args) override;
  void Add(const AddArgs& args) override;
  void RmsNorm(const RmsNormArgs& args) override;
  void LayerNorm(const LayerNormArgs& args) override;
  void Rope(const RopeArgs& args) override;

  // gemm.cc
  void MatMul(const MatMulArgs& args) override;
  void SwiGlu(const SwiGluArgs& args) override;
  void GatedMatMul(const GatedMatMulArgs& args) override;

  // attention.cc
  void Attention(const AttentionArgs& args) override;
  void SparseAttention(const SparseAttentionArgs& args) override;

  // sparse.cc
  void Pool(const PoolArgs& args) override;
  void Select(const SelectArgs& args) override;

  // hyper_connections.cc
  void ReadStreams(const ReadStreamsArgs& args) override;
  void WriteStreams(const WriteStreamsArgs& args) override;

  // routing.cc
  void RouterLogits(const RouterLogitsArgs& args) override;
  void Route(const RouteArgs& args) override;
  void Dispatch(const DispatchArgs& args) override;
  void Combine(const CombineArgs& args) override;

  // sampling.cc
  void Penalize(const PenalizeArgs& args) override;
  void Sample(const SampleArgs& args) override;
  void LogProbs(const LogProbsArgs& args) override;

 private:
  // The values that one matrix of a quantised weight stands for, row-major.
  static std::vector<Bf16> Dequantized(const Weight& weight, int group);

  Arithmetic arithmetic_;
};

}  // namespace lockstep
