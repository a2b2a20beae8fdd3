// Grouped-query attention (GQA) over the whole past, or over a sliding window of it.
#include "runtime/models/layers/linear.h"
#include "runtime/models/layers/sublayer.h"

namespace lockstep {
namespace {

class GqaLayer final : public Sublayer {
 public:
  explicit GqaLayer(const Gqa& spec) : spec_(spec) {}

  void Declare(Builder& builder, int index) override {
    const LayerSpec& layer = builder.spec.layer(index);
    const RoundingPlan& rounding = builder.rounding;
    const std::string prefix = builder.spec.LayerPrefix(index) + "self_attn.";
    const Extent head{spec_.head_dim, "head_dim"};
    const Extent q{spec_.heads * head.size, "num_attention_heads * head_dim"};
    const Extent kv{spec_.kv_heads * head.size, "num_key_value_heads * head_dim"};
    const HeadPartition split(spec_.heads, spec_.kv_heads, builder.layout);
    const int heads = split.heads.Own(spec_.heads), kv_heads = split.kv_heads.Own(spec_.kv_heads);
    q_columns_ = split.heads * head.size;
    kv_columns_ = split.kv_heads * head.size;
    kv_cols_ = kv_heads * head.size;

    Partition outputs = q_columns_ + kv_columns_ + kv_columns_;
    TableBuilder::Part q_proj{prefix + "q_proj", q};
    TableBuilder::Part k_proj{prefix + "k_proj", kv}, v_proj{prefix + "v_proj", kv};
    if (spec_.output_gate) {  // It follows each head of q in the checkpoint, and v here.
      q_proj.rows = {2 * q.size, "2 * " + q.origin};
      q_proj.runs = {{head.size, 0}, {head.size, q.size + 2 * kv.size}};
      k_proj.runs = {{1, q.size}};
      v_proj.runs = {{1, q.size + kv.size}};
      outputs = outputs + q_columns_;
    }
    qkv_proj_ = Linear(builder, {q_proj, k_proj, v_proj}, builder.hidden, outputs, spec_.qkv_bias,
                       {.head_dim = head.size, .kv_heads = kv_heads});
    const auto norm = [&](const char* name) {
      return spec_.qk_norm ? builder.tensors.Norm(prefix + name, head, layer.norm.form) : nullptr;
    };
    const bool k_stays_fp32 = spec_.qk_norm && rounding.qk_norm_high_precision;
    prepare_ = {.head_dim = head.size,
                .q_norm = norm("q_norm"),
                .k_norm = norm("k_norm"),
                .epsilon = layer.norm.epsilon,
                .high_precision = k_stays_fp32 || rounding.norm_high_precision,
                .k_fp32 = builder.Rows(k_stays_fp32 ? kv_cols_ : 0, DType::kF32),
                .rotary_dim = builder.spec.ropes[layer.rope_index].rotary_dim(),
                .table = builder.rope_tables[layer.rope_index],
                .rope_fp32 = rounding.rope.fp32};
    o_proj_ = ColumnParallelLinear(builder, prefix + "o_proj", q, spec_.output_bias);
    if (spec_.sinks) {
      sinks_ = builder.tensors.Rounded(prefix + "sinks", {{spec_.heads, "num_attention_heads"}},
                                       split.heads);
    }

    Declaration& declared = builder.declared;
    CacheGroupSpec::Kind kind = FullAttention();
    if (spec_.window > 0) kind = SlidingWindow{spec_.window - 1};
    keys_ = declared.cache.Add(kind, {kv_cols_, rounding.activations});
    values_ = declared.cache.Add(kind, {kv_cols_, rounding.activations});
    declared.head_dims.push_back(head.size);
    const std::tuple shape(heads, kv_heads, head.size);
    if (!declared.planned_heads && spec_.window == 0) declared.planned_heads = shape;
    planned_ = declared.planned_heads == shape && spec_.window == 0;
    qkv_ = builder.Rows(qkv_proj_.outputs());
    context_ = builder.Rows(q.size);
    gather_ = builder.Gather(q_columns_);
  }

  Result Run(const Pass& pass, const Matrix& x, const Matrix& out) const override {
    const DeviceBatch& batch = pass.batch;
    const Matrix qkv = qkv_.Rows(0, x.rows);
    const Matrix context = context_.Rows(0, x.rows), attended = gather_.Own(context);
    PrepareQkvArgs prepare = prepare_;
    prepare.q = qkv.Cols(0, attended.cols);
    prepare.k = qkv.Cols(prepare.q.cols, kv_cols_);
    prepare.v = qkv.Cols(prepare.q.cols + prepare.k.cols, prepare.k.cols);
    prepare.k_fp32.rows = x.rows;
    prepare.positions = batch.positions.data;
    prepare.k_cache = pass.cache[keys_].rows;
    prepare.v_cache = pass.cache[values_].rows;
    prepare.cache_rows = pass.inputs(keys_).slots.data;
    pass.ops.ProjectQkv({qkv_proj_.Args(x, qkv), prepare});
    pass.CopyBlocks(keys_);
    pass.CopyBlocks(values_);
    pass.Trace("q", prepare.q, q_columns_);
    pass.Trace("k", keys_, kv_columns_);
    pass.Trace("v", values_, kv_columns_);

    pass.ops.Attention({.q = prepare.q,
                        .k = prepare.k_cache,
                        .v = prepare.v_cache,
                        .head_dim = spec_.head_dim,
                        .scale = spec_.scale,
                        .batch = {.sequences = batch.sequences.data,
                                  .num_sequences = batch.sequences.size,
                                  .block_table = pass.inputs(keys_).block_table.data,
                                  .block_size = batch.block_size,
                                  .max_queries = batch.max_queries,
                                  .max_keys = batch.max_keys,
                                  .plan = planned_ ? batch.attention_plan : nullptr},
                        .out = attended,
                        .window = spec_.window,
                        .sinks = sinks_});
    pass.Trace("context", attended, q_columns_);
    if (spec_.output_gate) {
      const Matrix gate = qkv.Cols(qkv.cols - attended.cols, attended.cols);
      pass.ops.SigmoidGate({.x = attended, .gate = gate, .out = attended});
      pass.Trace("gated", attended, q_columns_);
    }
    gather_.Run(pass.ops, context);
    return {o_proj_.Run(pass.ops, context, out)};
  }

 private:
  const Gqa spec_;
  Partition q_columns_, kv_columns_;
  int kv_cols_ = 0;  // of this rank
  Linear qkv_proj_;
  ColumnParallelLinear o_proj_;
  PrepareQkvArgs prepare_;  // all that does not depend on the step
  const float* sinks_ = nullptr;
  ColumnId keys_, values_;
  bool planned_ = false;
  Matrix qkv_, context_;
  ColumnGather gather_;
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const Gqa& spec) { return std::make_unique<GqaLayer>(spec); }

}  // namespace lockstep
