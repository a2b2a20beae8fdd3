#include "runtime/models/layers/linear.h"

#include <algorithm>

namespace lockstep {
namespace {

// With N ranks an expert GEMM has N times the tokens and 1/N of the experts, and so as many rows.
void AddGemm(Builder& builder, const ModelGemms::Layer& layer, bool has_bias, const GemmUse& use) {
  if (layer.weight.dtype != DType::kBf16) return;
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
  return {.gate = add.Dense(prefix + "gate_proj", width, builder.hidden),
          .up = add.Dense(prefix + "up_proj", width, builder.hidden),
          .down = add.Dense(prefix + "down_proj", builder.hidden, width),
          .gate_bias = bias ? add.Bias(prefix + "gate_proj", width) : nullptr,
          .up_bias = bias ? add.Bias(prefix + "up_proj", width) : nullptr,
          .down_bias = bias ? add.Bias(prefix + "down_proj", builder.hidden) : nullptr};
}

}  // namespace

Linear::Linear(Builder& builder, const Parts& parts, const Extent& inputs, bool bias,
               const GemmUse& use)
    : weight_(builder.tensors.Stacked(parts, inputs)),
      bias_(bias ? builder.tensors.StackedBias(parts) : nullptr) {
  AddGemm(builder, {weight_}, bias, use);
}

Linear::Linear(Builder& builder, const Weight& weight, const float* bias, const GemmUse& use)
    : weight_(weight), bias_(bias) {
  AddGemm(builder, {weight_}, bias != nullptr, use);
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
            .out = builder.memory.scratch.Rows(max_rows, tensors.gate.rows, dtype),
            .limit = RoundTo(dtype, activation.limit),
            .form = activation.form};
  AddGemm(builder, {tensors.gate, tensors.up}, /*has_bias=*/false, use);
}

Matrix FeedForward::Run(Ops& ops, const Matrix& x, const Matrix& out,
                        const RowGroups& groups) const {
  GatedMatMulArgs gated = gated_;
  gated.x = x;
  gated.groups = groups;
  gated.groups.bias_stride = gated.gate.rows;
  gated.out.rows = out.rows;
  ops.GatedMatMul(gated);
  return down_.Run(ops, gated.out, out,
                   {.offsets = groups.offsets, .expected_rows = groups.expected_rows});
}

}  // namespace lockstep
