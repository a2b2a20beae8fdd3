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
    const HeadPartition split(spec_.value_heads, spec_.key_heads, builder.layout);
    const Partition key_columns = split.kv_heads * spec_.key_dim;
    value_columns_ = split.heads * spec_.value_dim;
    channel_columns_ = key_columns + key_columns + value_columns_;
    own_ = {key_columns.Own(keys_), value_columns_.Own(values_.size), split.heads.Own(heads_.size)};

    const Weight projection = DeclareProjection(
        builder, prefix, channel_columns_ + value_columns_ + split.heads + split.heads);
    const int padded = CeilDiv(projection.rows, kProjectionMultiple) * kProjectionMultiple;
    in_proj_ = Linear(builder, projection, nullptr, {.library_may_run = padded == projection.rows});
    conv_weight_ = add.Rounded(
        prefix + "conv1d.weight",
        {channels_, {1, "linear_conv_kernel_dim"}, {spec_.conv_taps, "linear_conv_kernel_dim"}},
        channel_columns_ * spec_.conv_taps);
    a_log_ = add.Fp32(prefix + "A_log", {heads_}, split.heads);
    dt_bias_ = add.Fp32(prefix + "dt_bias", {heads_}, split.heads);
    norm_ = add.Fp32(prefix + "norm.weight", {value_dim}, {}, Slot::Role::kNorm);
    epsilon_ = builder.spec.layer(index).norm.epsilon;
    out_proj_ = ColumnParallelLinear(builder, prefix + "out_proj", values_);

    CacheSpec& cache = builder.declared.cache;
    conv_states_ = cache.Add(Recurrent(), {(spec_.conv_taps - 1) * own_.channels(), dtype});
    states_ = cache.Add(Recurrent(), {own_.values * spec_.key_dim, DType::kF32});
    projected_ = builder.Rows(padded).Cols(0, projection.rows);
    convolved_ = builder.Rows(own_.channels());
    context_ = builder.Rows(values_.size);
    gather_ = builder.Gather(value_columns_);
  }

  Result Run(const Pass& pass, const Matrix& x, const Matrix& out) const override {
    Ops& ops = pass.ops;
    const RecurrentBatch batch = pass.Recurrences(states_);
    const Matrix projected = in_proj_.Run(ops, x, projected_);
    const Matrix qkv = projected.Cols(0, own_.channels());
    const Matrix z = projected.Cols(qkv.cols, own_.values);
    const Matrix gates = projected.Cols(qkv.cols + z.cols, 2 * own_.heads);
    pass.Trace("qkv", qkv, channel_columns_);

    const Matrix convolved = convolved_.Rows(0, x.rows);
    ops.CausalConv(
        {qkv, conv_weight_, spec_.conv_taps, batch, pass.cache[conv_states_].rows, convolved});
    pass.Trace("conv", convolved, channel_columns_);

    const Matrix whole = context_.Rows(0, x.rows), context = gather_.Own(whole);
    ops.DeltaRule({.q = convolved.Cols(0, own_.keys),
                   .k = convolved.Cols(own_.keys, own_.keys),
                   .v = convolved.Cols(2 * own_.keys, own_.values),
                   .b = gates.Cols(0, own_.heads),
                   .a = gates.Cols(own_.heads, own_.heads),
                   .a_log = a_log_,
                   .dt_bias = dt_bias_,
                   .key_dim = spec_.key_dim,
                   .batch = batch,
                   .states = pass.cache[states_].rows,
                   .out = context});
    pass.Trace("context", context, value_columns_);
    ops.GatedNorm({context, z, norm_, spec_.value_dim, epsilon_, context});
    pass.Trace("gated", context, value_columns_);
    gather_.Run(ops, whole);
    return {out_proj_.Run(ops, whole, out)};
  }

 private:
  // What this rank has: columns of k and of v, and value heads.
  struct Share {
    int keys = 0, values = 0, heads = 0;

    int channels() const { return 2 * keys + values; }
  };

  // One matrix gives q, k, v, z, b and a, side by side.
  Weight DeclareProjection(Builder& builder, const std::string& prefix,
                           const Partition& outputs) const {
    TableBuilder& add = builder.tensors;
    if (!builder.spec.names.fused_by_key_head) {
      return add.Stacked({{prefix + "in_proj_qkv", channels_},
                          {prefix + "in_proj_z", values_},
                          {prefix + "in_proj_b", heads_},
                          {prefix + "in_proj_a", heads_}},
                         builder.hidden, outputs);
    }
    const int z = channels_.size, b = z + values_.size, a = b + heads_.size;
    const int group = spec_.value_heads / spec_.key_heads, run = group * spec_.value_dim;
    return add.Stacked({{prefix + "in_proj_qkvz",
                         {b, channels_.origin + " + " + values_.origin},
                         {{spec_.key_dim, 0}, {spec_.key_dim, keys_}, {run, 2 * keys_}, {run, z}}},
                        {prefix + "in_proj_ba",
                         {2 * heads_.size, "2 * " + heads_.origin},
                         {{group, b}, {group, a}}}},
                       builder.hidden, outputs);
  }

  const GatedDeltaNet spec_;
  const int keys_ = spec_.key_heads * spec_.key_dim;
  const Extent heads_{spec_.value_heads, "linear_num_value_heads"};
  const Extent values_{heads_.size * spec_.value_dim, heads_.origin + " * linear_value_head_dim"};
  const Extent channels_{2 * keys_ + values_.size,
                         "2 * linear_num_key_heads * linear_key_head_dim + " + values_.origin};
  Partition value_columns_, channel_columns_;
  Share own_;
  Linear in_proj_;
  ColumnParallelLinear out_proj_;
  const float *conv_weight_ = nullptr, *a_log_ = nullptr, *dt_bias_ = nullptr, *norm_ = nullptr;
  float epsilon_ = 0;
  ColumnId conv_states_, states_;
  Matrix projected_, convolved_, context_;
  ColumnGather gather_;
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const GatedDeltaNet& spec) {
  return std::make_unique<GatedDeltaNetLayer>(spec);
}

}  // namespace lockstep
