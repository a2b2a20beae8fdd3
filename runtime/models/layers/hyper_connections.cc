// Hyper-connections: several residual streams, of which each sublayer reads a weighted sum, and
// which are mixed with one another when it writes.
#include <vector>

#include "runtime/models/layers/residual.h"

namespace lockstep {
namespace {

class HyperConnections final : public Residual {
 public:
  explicit HyperConnections(const HyperConnectionRule& rule) : rule_(rule) {}

  void Declare(Builder& builder) override {
    const auto rows = [&](int cols, DType dtype) {
      return builder.memory.activations.Rows(builder.capacity.tokens, cols, dtype);
    };
    embeddings_ = rows(builder.hidden.size, builder.rounding.activations);
    streams_ = rows(rule_.streams * builder.hidden.size, builder.rounding.activations);
    coefficients_ = rows(rule_.coefficients(), DType::kF32);
    inputs_.clear();
  }

  void DeclareInput(Builder& builder, const std::string& norm, NormSpec spec,
                    const std::string& connection) override {
    TableBuilder& add = builder.tensors;
    const bool writes = inputs_.size() < 2 * builder.spec.layers.size();  // The head only reads.
    const Extent count = writes ? Extent{rule_.coefficients(), "(2 + hc_mult) * hc_mult"}
                                : Extent{rule_.streams, "hc_mult"};
    const Extent all{streams_.cols, "hc_mult * hidden_size"};
    inputs_.push_back({.coefficients = count.size,
                       .projection = add.Fp32(connection + "fn", {count, all}),
                       .scale = add.Fp32(connection + "scale", {{writes ? 3 : 1, "model_type"}}),
                       .base = add.Fp32(connection + "base", {count}),
                       .norm = add.Norm(norm, builder.hidden),
                       .epsilon = spec.epsilon});
  }

  Matrix embeddings(int tokens) const override { return embeddings_.Rows(0, tokens); }

  // Every stream begins as the embedding.
  void Begin(const Pass& pass, const Matrix& x) const override {
    for (int col = 0; col < streams_.cols; col += x.cols) {
      pass.ops.CopyRows(
          {.count = x.rows, .from = embeddings(x.rows), .to = streams_.Cols(col, x.cols)});
    }
    Read(pass, inputs_[0], x);
  }

  // It writes by the coefficients of the last Read.
  void Advance(const Pass& pass, const Sublayer::Result& result, int next,
               const Matrix& x) const override {
    Ops& ops = pass.ops;
    ops.WriteStreams({streams_.Rows(0, x.rows), ops.SublayerResult(result.dense, result.routed, x),
                      coefficients_.Rows(0, x.rows)});
    pass.Trace("residual", streams_);
    Read(pass, inputs_[next], x);
  }

 private:
  struct Input {
    int coefficients;
    const float *projection, *scale, *base, *norm;
    float epsilon;
  };

  // The projection comes before the division by the RMS, which saves an fp32 copy of the streams.
  void Read(const Pass& pass, const Input& input, const Matrix& x) const {
    Ops& ops = pass.ops;
    const Matrix streams = streams_.Rows(0, x.rows);
    const Matrix logits = coefficients_.Rows(0, x.rows).Cols(0, input.coefficients);
    ops.RouterLogits({.x = streams, .weight = input.projection, .out = logits});
    ops.ReadStreams({streams, logits, input.scale, input.base, input.epsilon, rule_, x});
    pass.NextScope();
    pass.Trace("hc.coefficients", logits);
    pass.Trace("hc.out", x);
    ops.RmsNorm({x, input.norm, x.cols, input.epsilon, false, x});
  }

  const HyperConnectionRule rule_;
  Matrix embeddings_, streams_, coefficients_;
  std::vector<Input> inputs_;
};

}  // namespace

std::unique_ptr<Residual> MakeHyperConnections(const HyperConnectionRule& rule) {
  return std::make_unique<HyperConnections>(rule);
}

}  // namespace lockstep
