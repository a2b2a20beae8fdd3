#include "runtime/models/layers/residual.h"

#include <vector>

namespace lockstep {
namespace {

class ResidualSum final : public Residual {
 public:
  void Declare(Builder& builder) override {
    stream_ = builder.memory.activations.Rows(builder.capacity.tokens, builder.hidden.size,
                                              builder.rounding.activations);
    multiplier_ = builder.spec.residual_multiplier;
    high_precision_ = builder.rounding.norm_high_precision;
    norms_.clear();
  }

  void DeclareInput(Builder& builder, const std::string& norm, NormSpec spec,
                    const std::string& /*connection*/) override {
    norms_.push_back({builder.tensors.Norm(norm, builder.hidden, spec.form), spec.epsilon});
  }

  Matrix embeddings(int tokens) const override { return stream_.Rows(0, tokens); }

  void Begin(const Pass& pass, const Matrix& x) const override {
    pass.ops.RmsNorm(
        {stream_.Rows(0, x.rows), norms_[0].weight, x.cols, norms_[0].epsilon, high_precision_, x});
    pass.NextScope();
  }

  void Advance(const Pass& pass, const Sublayer::Result& result, int next,
               const Matrix& x) const override {
    pass.ops.AddNorm({stream_.Rows(0, x.rows), result.dense, result.routed, multiplier_,
                      norms_[next].weight, norms_[next].epsilon, x, high_precision_});
    pass.Trace("residual", stream_);
    pass.NextScope();
  }

 private:
  struct Norm {
    const float* weight;
    float epsilon;
  };

  Matrix stream_;
  float multiplier_ = 1;
  bool high_precision_ = false;
  std::vector<Norm> norms_;
};

}  // namespace

std::unique_ptr<Residual> MakeResidualSum() { return std::make_unique<ResidualSum>(); }

}  // namespace lockstep
