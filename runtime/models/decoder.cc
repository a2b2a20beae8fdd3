#include "runtime/models/decoder.h"

#include <algorithm>

namespace lockstep {
namespace {

// Rows of logits are padded to this, so that each is aligned whatever the vocabulary.
constexpr int kLogitsMultiple = 64;

}  // namespace

Decoder::Decoder(const ModelSpec& spec, const RoundingPlan& rounding, const TensorGroup& group)
    : spec_(spec),
      rounding_(rounding),
      group_(group),
      residual_(spec.hyper_connections ? MakeHyperConnections(*spec.hyper_connections)
                                       : MakeResidualSum()),
      mtp_(spec.mtp ? std::make_unique<MtpHead>(*spec.mtp) : nullptr) {
  const auto make = [](const auto& part) { return MakeSublayer(part); };
  for (const LayerSpec& layer : spec.layers) {
    sublayers_.push_back(std::visit(make, layer.mixer));
    sublayers_.push_back(std::visit(make, layer.ffn));
  }
}

// The order of the tensors is that of their slots, which seed dummy weights.
Declaration Decoder::Declare(const WeightPacker& packer, const Capacity& capacity,
                             const Builder::Memory& memory, bool lists_tensors) {
  Builder builder(spec_, rounding_, group_, packer, capacity, memory);
  builder.lists_tensors = lists_tensors;
  Arena& activations = memory.activations;
  builder.Width(builder.hidden);
  x_ = activations.Rows(capacity.tokens, spec_.hidden_size, rounding_.activations);
  out_ = activations.Rows(capacity.tokens, spec_.hidden_size, rounding_.activations);
  routes_ = builder.Routes();
  positions_ = capacity.positions;
  for (const RopeSpec& rope : spec_.ropes) {
    builder.rope_tables.push_back(
        activations.Array<float>(int64_t{positions_} * rope.rotary_dim()));
  }
  rope_tables_ = builder.rope_tables;
  residual_->Declare(builder);

  embedding_ = Embedding(builder);
  for (int i = 0; i < spec_.num_layers(); ++i) {
    const auto declare = [&](Sublayer& sublayer, const char* norm, const char* connection) {
      const std::string prefix = spec_.LayerPrefix(i);
      residual_->DeclareInput(builder, prefix + norm, spec_.layers[i].norm, prefix + connection);
      memory.scratch.Rewind();
      sublayer.Declare(builder, i);
    };
    declare(*sublayers_[2 * i], "input_layernorm", "attn_hc.");
    declare(*sublayers_[2 * i + 1], "post_attention_layernorm", "ffn_hc.");
  }
  residual_->DeclareInput(builder, "model.norm", spec_.final_norm, "model.hc_head.hc_");
  DeclareHead(builder);
  if (mtp_ != nullptr) mtp_->Declare(builder, embedding_);
  builder.declared.tensors = builder.tensors.Finish(spec_);
  return std::move(builder.declared);
}

void Decoder::DeclareHead(Builder& builder) {
  const int rows = builder.capacity.logit_rows;
  const int padded = CeilDiv(spec_.vocab_size, kLogitsMultiple) * kLogitsMultiple;
  builder.memory.scratch.Rewind();
  logits_ = builder.memory.scratch.Rows(rows, padded, rounding_.logits).Cols(0, spec_.vocab_size);
  gather_ = {group_, embedding_.vocabulary(), logits_, builder.memory.scratch};
  const GemmUse use{.max_tokens = rows,
                    .library_may_run = logits_.dtype == DType::kBf16 && padded == logits_.cols};
  if (spec_.tied_embeddings) {
    builder.tensors.Tie("lm_head.weight", "model.embed_tokens.weight");
    lm_head_ = Linear(builder, embedding_.table(), nullptr, use);
  } else {
    lm_head_ = Linear(builder, {{"lm_head", builder.vocab}}, builder.hidden,
                      embedding_.vocabulary(), /*bias=*/false, use);
  }
}

void Decoder::UploadTables(Device& device) const {
  embedding_.UploadIndex(device);
  constexpr int kPiece = 1024;
  std::vector<float> rows;
  for (size_t i = 0; i < rope_tables_.size(); ++i) {
    const int64_t dim = spec_.ropes[i].rotary_dim();
    for (int first = 0; first < positions_; first += kPiece) {
      rows.resize(std::min(kPiece, positions_ - first) * dim);
      FillRopeTable(spec_.ropes[i], first, rows);
      device.Upload(rope_tables_[i] + first * dim, rows.data(), rows.size() * sizeof(float));
    }
  }
}

void Decoder::Run(const Pass& pass) const {
  Ops& ops = pass.ops;
  const int tokens = pass.batch.tokens();
  const Matrix embedded = residual_->embeddings(tokens);
  embedding_.Run(ops, pass.batch.token_ids.data, embedded);
  if (spec_.embedding_multiplier != 1) {
    ops.Scale({.x = embedded, .multiplier = spec_.embedding_multiplier});
  }
  pass.Trace("embedding", embedded);
  const Matrix x = x_.Rows(0, tokens);
  residual_->Begin(pass, x);
  pass.Trace("norm", x);
  for (int i = 0; i < std::ssize(sublayers_); ++i) {
    const Sublayer::Result result = sublayers_[i]->Run(pass, x, out_.Rows(0, tokens));
    pass.Trace("out", result, x);
    residual_->Advance(pass, result, i + 1, x);
    pass.Trace("norm", x);
  }
}

Matrix Decoder::Logits(Ops& ops, const int32_t* rows, int count) const {
  return LogitsOf(ops, x_, rows, count);
}

void Decoder::RunMtp(const Pass& pass, const int32_t* next_ids, const int32_t* rows) const {
  mtp_->Run(pass, next_ids, rows != nullptr ? mtp_->output() : x_, rows, out_);
}

Matrix Decoder::MtpLogits(Ops& ops, const int32_t* rows, int count) const {
  return LogitsOf(ops, mtp_->output(), rows, count);
}

Matrix Decoder::LogitsOf(Ops& ops, const Matrix& hidden, const int32_t* rows, int count) const {
  const Matrix chosen = out_.Rows(0, count);
  ops.CopyRows({.count = count, .from = hidden, .from_rows = rows, .to = chosen});
  const Matrix logits = logits_.Rows(0, count);
  lm_head_.Run(ops, chosen, gather_.Own(logits));
  gather_.Run(ops, logits);
  if (spec_.logits_divisor != 1) ops.Scale({.x = logits, .divisor = spec_.logits_divisor});
  return logits;
}

Declaration DeclareModel(const ModelSpec& spec, const RoundingPlan& rounding, ParallelLayout layout,
                         const WeightPacker& packer, Arena& weights, bool lists_tensors) {
  Arena activations, scratch;
  return Decoder(spec, rounding, {layout})
      .Declare(packer, {}, {weights, activations, scratch}, lists_tensors);
}

absl::Status CheckShapes(const ModelSpec& spec, Backend& backend) {
  Arena nowhere;
  return DeclareModel(spec, {}, {}, backend.packer(), nowhere, /*lists_tensors=*/false)
      .CheckShapes(backend.device());
}

}  // namespace lockstep
