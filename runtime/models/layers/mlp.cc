// A dense SwiGLU network.
#include "runtime/models/layers/linear.h"
#include "runtime/models/layers/sublayer.h"

namespace lockstep {
namespace {

class MlpLayer final : public Sublayer {
 public:
  explicit MlpLayer(const Mlp& spec) : spec_(spec) {}

  void Declare(Builder& builder, int index) override {
    network_ = FeedForward(builder, builder.spec.LayerPrefix(index) + "mlp.",
                           builder.Width({spec_.width, "intermediate_size"}), spec_.bias,
                           {spec_.swiglu_limit});
    result_ = builder.Gather(builder.Split(builder.hidden.size));
  }

  Result Run(const Pass& pass, const Matrix& x, const Matrix& out) const override {
    network_.Run(pass.ops, x, result_.Own(out));
    pass.Trace("activation", network_.activation());
    result_.Run(pass.ops, out);
    return {out};
  }

 private:
  const Mlp spec_;
  FeedForward network_;
  ColumnGather result_;
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const Mlp& spec) { return std::make_unique<MlpLayer>(spec); }

}  // namespace lockstep
