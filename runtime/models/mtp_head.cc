#include "runtime/models/mtp_head.h"

#include "runtime/spec/mtp.h"

namespace lockstep {

MtpHead::MtpHead(const MtpSpec& spec)
    : mixer_(std::visit([](const auto& part) { return MakeSublayer(part); }, spec.layer.mixer)),
      ffn_(std::visit([](const auto& part) { return MakeSublayer(part); }, spec.layer.ffn)),
      residual_(MakeResidualSum()) {}

void MtpHead::Declare(Builder& builder, const Embedding& embedding) {
  const int index = builder.spec.num_layers();
  const NormSpec norm = builder.spec.layer(index).norm;
  const MtpNames names = MtpNamesOf(builder.spec);
  const Extent& hidden = builder.hidden;
  TableBuilder& add = builder.tensors;
  Arena& scratch = builder.memory.scratch;

  add.BeginMtpHead(names.prefix);
  for (const std::string& module : names.repeated) add.LeaveUnused(module);
  embedding_ = embedding;
  embedding_norm_ = add.Norm(names.embedding_norm, hidden, norm.form);
  hidden_norm_ = add.Norm(names.hidden_norm, hidden, norm.form);
  epsilon_ = norm.epsilon;
  high_precision_ = builder.rounding.norm_high_precision;
  scratch.Rewind();
  projection_ =
      ColumnParallelLinear(builder, names.projection, {2 * hidden.size, "2 * " + hidden.origin});
  joined_ = builder.Rows(2 * hidden.size);
  x_ = builder.memory.activations.Rows(builder.capacity.tokens, hidden.size,
                                       builder.rounding.activations);

  residual_->Declare(builder);
  const auto declare = [&](Sublayer& sublayer, const char* input_norm) {
    residual_->DeclareInput(builder, names.layer + input_norm, norm, "");
    scratch.Rewind();
    sublayer.Declare(builder, index);
  };
  declare(*mixer_, "input_layernorm");
  declare(*ffn_, "post_attention_layernorm");
  residual_->DeclareInput(builder, names.final_norm, norm, "");
}

void MtpHead::Run(const Pass& pass, const int32_t* next_ids, const Matrix& hidden,
                  const int32_t* rows, const Matrix& room) const {
  Ops& ops = pass.ops;
  const int tokens = pass.batch.tokens(), width = x_.cols;
  const Matrix x = x_.Rows(0, tokens), out = room.Rows(0, tokens), joined = joined_.Rows(0, tokens);
  const auto normalize = [&](const Matrix& input, const float* weight, int first) {
    ops.RmsNorm({input, weight, width, epsilon_, high_precision_, joined.Cols(first, width)});
  };
  embedding_.Run(ops, next_ids, out);
  normalize(out, embedding_norm_, 0);
  if (rows != nullptr) {
    ops.CopyRows({.count = tokens, .from = hidden, .from_rows = rows, .to = out});
  }
  normalize(rows != nullptr ? out : hidden.Rows(0, tokens), hidden_norm_, width);
  projection_.Run(ops, joined, residual_->embeddings(tokens));

  residual_->Begin(pass, x);
  residual_->Advance(pass, mixer_->Run(pass, x, out), 1, x);
  residual_->Advance(pass, ffn_->Run(pass, x, out), 2, x);
}

}  // namespace lockstep
