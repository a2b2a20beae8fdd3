// Gated DeltaNet: linear attention, whose past is a state of fixed size.
#include "runtime/models/layers/linear.h"
#include "runtime/models/layers/sublayer.h"

namespace lockstep {
namespace {

// Rows of the projection are padded to this, so that each is aligned whatever the head count.
constexpr int kProjectionMultiple = 16;

class GatedDeltaNetLayer final : public Sublayer {
 public:
  explicit GatedDeltaNetLayer(const GatedDeltaNet& spec) : spec_(spec) {}

  void Declare(Builder& builder, int index) override {
    TableBuilder& add = builder.tensors;
    const DType dtype = builder.rounding.activations;
    const std::string prefix = builder.spec.LayerPrefix(index) + "linear_attn.";
    builder.Width({spec_.key_dim, "linear_key_head_dim"}, &ShapeLimits::max_state_dim);
    const Extent value_dim = builder.Width({spec_.value_dim, "linear_value_head_dim"});

    const Weight projection = DeclareProjection(builder, prefix);
    const int padded = CeilDiv(projection.rows, kProjectionMultiple) * kProjectionMultiple;
    in_proj_ = Linear(builder, projection, nullptr, {.library_may_run = padded == projection.rows});
    conv_weight_ = add.Rounded(
        prefix + "conv1d.weight",
        {channels_, {1, "linear_conv_kernel_dim"}, {spec_.conv_taps, "linear_conv_kernel_dim"}});
    a_log_ = add.Fp32(prefix + "A_log", {heads_});
    dt_bias_ = add.Fp32(prefix + "dt_bias", {heads_});
    norm_ = add.Fp32(prefix + "norm.weight", {value_dim}, Slot::Role::kNorm);
    epsilon_ = builder.spec.layer(index).norm.epsilon;
    out_proj_ = Linear(builder, {{prefix + "out_proj", builder.hidden}}, values_);

    CacheSpec& cache = builder.declared.cache;
    conv_states_ = cache.Add(Recurrent(), {(spec_.conv_taps - 1) * channels_.size, dtype});
    states_ = cache.Add(Recurrent(), {values_.size * spec_.key_dim, DType::kF32});
    projected_ = builder.Rows(padded).Cols(0, projection.rows);
    convolved_ = builder.Rows(channels_.size);
    context_ = builder.Rows(values_.size);
  }

  Result Run(const Pass& pass, const Matrix& x, const Matrix& out) const override {
    Ops& ops = pass.ops;
    const RecurrentBatch batch = pass.Recurrences(states_);
    const Matrix projected = in_proj_.Run(ops, x, projected_);
    const Matrix qkv = projected.Cols(0, channels_.size);
    const Matrix z = projected.Cols(qkv.cols, values_.size);
    const Matrix gates = projected.Cols(qkv.cols + z.cols, 2 * heads_.size);
    pass.Trace("qkv", qkv);

    const Matrix convolved = convolved_.Rows(0, x.rows);
    ops.CausalConv(
        {qkv, conv_weight_, spec_.conv_taps, batch, pass.cache[conv_states_].rows, convolved});
    pass.Trace("conv", convolved);

    const Matrix context = context_.Rows(0, x.rows);
    ops.DeltaRule({.q = convolved.Cols(0, keys_),
                   .k = convolved.Cols(keys_, keys_),
                   .v = convolved.Cols(2 * keys_, values_.size),
                   .b = gates.Cols(0, heads_.size),
                   .a = gates.Cols(heads_.size, heads_.size),
                   .a_log = a_log_,
                   .dt_bias = dt_bias_,
                   .key_dim = spec_.key_dim,
                   .batch = batch,
                   .states = pass.cache[states_].rows,
                   .out = context});
    pass.Trace("context", context);
    ops.GatedNorm({context, z, norm_, spec_.value_dim, epsilon_, context});
    pass.Trace("gated", context);
    return {out_proj_.Run(ops, context, out)};
  }

 private:
  // One matrix gives q, k, v, z, b and a, side by side.
  Weight DeclareProjection(Builder& builder, const std::string& prefix) const {
    TableBuilder& add = builder.tensors;
    if (!builder.spec.names.fused_by_key_head) {
      return add.Stacked({{prefix + "in_proj_qkv", channels_},
                          {prefix + "in_proj_z", values_},
                          {prefix + "in_proj_b", heads_},
                          {prefix + "in_proj_a", heads_}},
                         builder.hidden);
    }
    const int z = channels_.size, b = z + values_.size, a = b + heads_.size;
    const int group = spec_.value_heads / spec_.key_heads, run = group * spec_.value_dim;
    return add.Stacked({{prefix + "in_proj_qkvz",
                         {b, channels_.origin + " + " + values_.origin},
                         {{spec_.key_dim, 0}, {spec_.key_dim, keys_}, {run, 2 * keys_}, {run, z}}},
                        {prefix + "in_proj_ba",
                         {2 * heads_.size, "2 * " + heads_.origin},
                         {{group, b}, {group, a}}}},
                       builder.hidden);
  }

  const GatedDeltaNet spec_;
  const int keys_ = spec_.key_heads * spec_.key_dim;
  const Extent heads_{spec_.value_heads, "linear_num_value_heads"};
  const Extent values_{heads_.size * spec_.value_dim, heads_.origin + " * linear_value_head_dim"};
  const Extent channels_{2 * keys_ + values_.size,
                         "2 * linear_num_key_heads * linear_key_head_dim + " + values_.origin};
  Linear in_proj_, out_proj_;
  const float *conv_weight_ = nullptr, *a_log_ = nullptr, *dt_bias_ = nullptr, *norm_ = nullptr;
  float epsilon_ = 0;
  ColumnId conv_states_, states_;
  Matrix projected_, convolved_, context_;
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const GatedDeltaNet& spec) {
  return std::make_unique<GatedDeltaNetLayer>(spec);
}

}  // namespace lockstep
