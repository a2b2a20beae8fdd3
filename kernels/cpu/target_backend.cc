// Presents one target's kernels as a Backend.

#include <memory>
#include <string>
#include <utility>

#include "kernels/cpu/kernels.h"
#include "kernels/host_backend.h"

namespace lockstep::cpu::LS_TARGET {
namespace {

namespace target = LS_TARGET;

class TargetBackend final : public HostBackend {
 public:
  TargetBackend(int threads, std::string description)
      : context_(threads), description_(std::move(description)) {}

  std::string Description() const override { return description_; }
  int64_t PackedSize(int rows, int cols) const override { return target::PackedSize(rows, cols); }
  void WriteWeight(const Weight& weight, int group, int first_row, const Matrix& host) override {
    target::WriteWeight(context_, weight, group, first_row, host);
  }
  int64_t QuantizedSize(int rows, int cols, Quantization quantization) const override {
    return target::QuantizedSize(rows, cols, quantization);
  }
  void WriteCodes(const Weight& weight, int group, int first_row, int rows,
                  const uint8_t* codes) override {
    target::WriteCodes(context_, weight, group, first_row, rows, codes);
  }
  void WriteScales(const Weight& weight, int group, const float* scales) override {
    target::WriteScales(context_, weight, group, scales);
  }

  void Embed(const EmbedArgs& args) override { target::Embed(context_, args); }
  void CopyRows(const CopyRowsArgs& args) override { target::CopyRows(context_, args); }
  void Scale(const ScaleArgs& args) override { target::Scale(context_, args); }
  void Add(const AddArgs& args) override { target::Add(context_, args); }
  void RmsNorm(const RmsNormArgs& args) override { target::RmsNorm(context_, args); }
  void Rope(const RopeArgs& args) override { target::Rope(context_, args); }
  void MatMul(const MatMulArgs& args) override { target::MatMul(context_, args); }
  void SwiGlu(const SwiGluArgs& args) override { target::SwiGlu(context_, args); }
  void GatedMatMul(const GatedMatMulArgs& args) override { target::GatedMatMul(context_, args); }
  void BlockMatMul(const BlockMatMulArgs& args) override { target::BlockMatMul(context_, args); }
  void Attention(const AttentionArgs& args) override { target::Attention(context_, args); }
  void RouterLogits(const RouterLogitsArgs& args) override { target::RouterLogits(context_, args); }
  void Route(const RouteArgs& args) override { target::Route(context_, args); }
  void Dispatch(const DispatchArgs& args) override { target::Dispatch(args); }
  void Combine(const CombineArgs& args) override { target::Combine(context_, args); }
  void Penalize(const PenalizeArgs& args) override { target::Penalize(args); }
  void Sample(const SampleArgs& args) override { target::Sample(context_, args); }
  void LogProbs(const LogProbsArgs& args) override { target::LogProbs(context_, args); }
  void LayerNorm(const LayerNormArgs& args) override { target::LayerNorm(context_, args); }
  void Pool(const PoolArgs& args) override { target::Pool(context_, args); }
  void Select(const SelectArgs& args) override { target::Select(context_, args); }
  void SparseAttention(const SparseAttentionArgs& args) override {
    target::SparseAttention(context_, args);
  }
  void ReadStreams(const ReadStreamsArgs& args) override { target::ReadStreams(context_, args); }
  void WriteStreams(const WriteStreamsArgs& args) override { target::WriteStreams(context_, args); }

 private:
  Context context_;
  std::string description_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(int threads, std::string description) {
  return std::make_unique<TargetBackend>(threads, std::move(description));
}

}  // namespace lockstep::cpu::LS_TARGET
