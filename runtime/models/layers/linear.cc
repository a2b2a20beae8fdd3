#include "runtime/models/layers/linear.h"

#include <algorithm>

namespace lockstep {
namespace {

// With N ranks an expert GEMM has N times the tokens and 1/N of the experts, and so as many rows.
void AddGemm(Builder& builder, const ModelGemms::Layer& layer, bool has_bias, const GemmUse& use) {
  if (layer.weight.dtype != DType::kBf16 || layer.weight.rows * layer.weight.groups == 0) return;
  ModelGemms& gemms =
      builder.declared.gemms[GemmShape::Of(use.kind, layer.weight, layer.up.rows > 0)];
  // Block-diagonal weights of one shape may differ in their blocks, and a trial has one number.
  if (!gemms.layers.empty() && gemms.layers[0].weight.groups != layer.weight.groups) return;
  gemms.layers.push_back(layer);
  gemms.plain |= !has_bias && use.library_may_run;
  gemms.rows_per_token = use.rows_per_token;
  gemms.max_tokens = std::max(gemms.max_tokens, std::min(use.max_tokens, builder.capacity.tokens));
  if (use.head_dim == 0) return;
  gemms.head_dim = use.head_dim;
  gemms.kv_heads = use.kv_heads;
}

FeedForward::Tensors DeclareMlp(Builder& builder, const std::string& prefix, const Extent& width,
                                bool bias) {
  TableBuilder& add = builder.tensors;
  const Partition inner = builder.Split(width.size), outer = builder.Split(builder.hidden.size);
  return {.gate = add.Dense(prefix + "gate_proj", width, builder.hidden, inner),
          .up = add.Dense(prefix + "up_proj", width, builder.hidden, inner),
          .down = add.Dense(prefix + "down_proj", builder.hidden, width, outer),
          .gate_bias = bias ? add.Bias(prefix + "gate_proj", width, inner) : nullptr,
          .up_bias = bias ? add.Bias(prefix + "up_proj", width, inner) : nullptr,
          .down_bias = bias ? add.Bias(prefix + "down_proj", builder.hidden, outer) : nullptr,
          .width = inner};
}

}  // namespace

Linear::Linear(Builder& builder, const Parts& parts, const Extent& inputs, const Partition& outputs,
               bool bias, const GemmUse& use)
    : weight_(builder.tensors.Stacked(parts, inputs, outputs)),
      bias_(bias ? builder.tensors.StackedBias(parts, outputs) : nullptr) {
  AddGemm(builder, {weight_}, bias, use);
}

Linear::Linear(Builder& builder, const Weight& weight, const float* bias, const GemmUse& use)
    : weight_(weight), bias_(bias) {
  AddGemm(builder, {weight_}, bias != nullptr, use);
}

ColumnParallelLinear::ColumnParallelLinear(Builder& builder, const std::string& module,
                                           const Extent& inputs, bool bias)
    : linear_(builder, {{module, builder.hidden}}, inputs, builder.Split(builder.hidden.size),
              bias),
      gather_(builder.Gather(builder.Split(builder.hidden.size))) {}

Matrix ColumnParallelLinear::Run(Ops& ops, const Matrix& x, const Matrix& room) const {
  const Matrix out = room.Rows(0, x.rows);
  linear_.Run(ops, x, gather_.Own(out));
  gather_.Run(ops, out);
  return out;
}

FeedForward::FeedForward(Builder& builder, const std::string& prefix, const Extent& width,
                         bool bias, Activation activation)
    : FeedForward(builder, DeclareMlp(builder, prefix, width, bias), activation, {},
                  builder.capacity.tokens) {}

FeedForward::FeedForward(Builder& builder, const Tensors& tensors, Activation activation,
                         const GemmUse& use, int max_rows)
    : down_(builder, tensors.down, tensors.down_bias, use) {
  const DType dtype = builder.rounding.activations;
  gated_ = {.gate = tensors.gate,
            .up = tensors.up,
            .gate_bias = tensors.gate_bias,
            .up_bias = tensors.up_bias,
            .out = builder.memory.scratch.Rows(max_rows, tensors.down.cols, dtype),
            .limit = RoundTo(dtype, activation.limit),
            .form = activation.form};
  gather_ = {builder.group, tensors.width, gated_.out, builder.memory.scratch};
  AddGemm(builder, {tensors.gate, tensors.up}, /*has_bias=*/false, use);
}

Matrix FeedForward::Run(Ops& ops, const Matrix& x, const Matrix& out,
                        const RowGroups& groups) const {
  ColumnGather::Run(ops, {Activate(ops, x, out.rows, groups)});
  return Project(ops, out, groups);
}

ColumnGather::Pending FeedForward::Activate(Ops& ops, const Matrix& x, int rows,
                                            const RowGroups& groups) const {
  const Matrix whole = gated_.out.Rows(0, rows);
  GatedMatMulArgs gated = gated_;
  gated.x = x;
  gated.groups = groups;
  gated.groups.bias_stride = gated.gate.rows;
  gated.out = gather_.Own(whole);
  if (gated.out.cols > 0) ops.GatedMatMul(gated);
  return {gather_, whole};
}

Matrix FeedForward::Project(Ops& ops, const Matrix& out, const RowGroups& groups) const {
  return down_.Run(ops, gated_.out.Rows(0, out.rows), out,
                   {.offsets = groups.offsets, .expected_rows = groups.expected_rows});
}

}  // namespace lockstep
