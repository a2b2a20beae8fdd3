#include "runtime/models/decoder.h"

#include <algorithm>
#include <array>

namespace lockstep {
namespace {

void UploadRopeTable(Backend& backend, const RopeConfig& rope, int positions, float* table) {
  if (table == nullptr) return;  // A dry run has no memory.
  constexpr int kPiece = 1024;
  const int64_t dim = rope.rotary_dim();
  std::vector<float> rows;
  for (int first = 0; first < positions && dim > 0; first += kPiece) {
    rows.resize(std::min(kPiece, positions - first) * dim);
    FillRopeTable(rope, first, rows);
    backend.device().Upload(table + first * dim, rows.data(), rows.size() * sizeof(float));
  }
}

}  // namespace

ForwardPass::ForwardPass(Ops& ops, const ModelConfig& config, const Weights& weights,
                         Precision precision)
    : ops_(ops), config_(config), weights_(weights), precision_(precision) {
  constexpr std::array kMakers = {MakeGroupedAttention, MakeLatentAttention, MakeWindowedAttention};
  attention_ = kMakers[static_cast<int>(config.mechanism)](ops, config, precision);
  if (config.streams.streams > 0) streams_.emplace(ops, config);
}

absl::StatusOr<std::unique_ptr<ForwardPass>> ForwardPass::Make(
    Backend& backend, const ModelConfig& config, const Weights& weights, Precision precision,
    Capacity capacity, ExpertExchange* exchange) {
  std::unique_ptr<ForwardPass> pass(new ForwardPass(backend.ops(), config, weights, precision));
  pass->exchange_ = exchange;
  LS_ASSIGN_OR_RETURN(pass->memory_,
                      Arena::Make(backend.device(), "activations (see --max-num-batched-tokens)",
                                  [&](Arena& arena) { pass->LayOut(arena, capacity); }));
  UploadRopeTable(backend, config.rope, capacity.positions, pass->rope_table_);
  UploadRopeTable(backend, config.windowed.compressed_rope, capacity.positions,
                  pass->compressed_rope_table_);
  return pass;
}

void ForwardPass::LayOut(Arena& arena, Capacity capacity) {
  const DType dtype = precision_.dtype;
  const int tokens = capacity.tokens;
  for (Matrix* matrix : {&stream_, &normed_, &delta_}) {
    *matrix = arena.Rows(tokens, config_.hidden_size, dtype);
  }
  attention_->LayOut(arena, tokens, capacity.positions);
  if (streams_) streams_->LayOut(arena, tokens, dtype);

  const MoeConfig& moe = config_.moe;
  const int slots = tokens * moe.rule.top_k;
  const int64_t dense_inner = int64_t{tokens} * std::max(config_.dense_width, moe.shared_width);
  const int64_t expert_rows = exchange_ != nullptr ? exchange_->max_rows() : slots;
  inner_ = arena.Bytes(std::max(dense_inner, expert_rows * moe.width) * SizeOf(dtype));
  gate_logits_ = arena.Rows(tokens, moe.experts, precision_.gate_dtype());
  expert_rows_ = arena.Rows(exchange_ != nullptr ? 0 : slots, config_.hidden_size, dtype);
  routes_ = arena.Array<int32_t>(int64_t{slots} * config_.moe_layers());
  route_weights_ = arena.Array<float>(slots);
  offsets_ = arena.Array<int32_t>(moe.experts + 1);
  sources_ = arena.Array<int32_t>(slots);
  slot_rows_ = arena.Array<int32_t>(slots);

  const int padded_vocab = CeilDiv(config_.vocab_size, kLogitsMultiple) * kLogitsMultiple;
  logits_ = arena.Rows(capacity.logit_rows, padded_vocab, precision_.logits_dtype());
  logits_.cols = config_.vocab_size;
  rope_table_ = arena.Array<float>(int64_t{capacity.positions} * config_.rope.rotary_dim());
  compressed_rope_table_ = arena.Array<float>(int64_t{capacity.positions} *
                                              config_.windowed.compressed_rope.rotary_dim());
}

void ForwardPass::Run(const TokenBatch& batch, const KvCache& cache) {
  const Matrix x = normed_.Rows(0, batch.tokens);
  const Matrix delta = delta_.Rows(0, batch.tokens);
  Begin(batch, weights_.layers[0].attention_input);

  int32_t* expert_ids = routes_;
  for (int i = 0; i < config_.layers(); ++i) {
    const LayerWeights& layer = weights_.layers[i];
    const float* table = config_.compresses(i) ? compressed_rope_table_ : rope_table_;
    attention_->Run({i, layer, batch, cache.layers[i], table}, x, delta);
    Advance({delta}, layer.mlp_input, x);

    const InputWeights& next =
        i + 1 < config_.layers() ? weights_.layers[i + 1].attention_input : weights_.head_input;
    if (config_.layer_is_moe[i]) {
      Advance(MixExperts(x, layer.moe, batch.token_ids, expert_ids), next, x);
      expert_ids += batch.tokens * config_.moe.rule.top_k;
    } else {
      Advance({FeedForward(x, layer.dense, {}, delta)}, next, x);
    }
  }
}

void ForwardPass::Begin(const TokenBatch& batch, const InputWeights& next) {
  const Matrix stream = stream_.Rows(0, batch.tokens);
  const Matrix x = normed_.Rows(0, batch.tokens);
  ops_.Embed({.table = weights_.embedding, .token_ids = batch.token_ids, .out = stream});
  if (config_.embedding_multiplier != 1) {
    ops_.Scale({.x = stream, .multiplier = config_.embedding_multiplier});
  }
  if (!streams_) return ops_.RmsNorm({stream, next.norm, x.cols, config_.norm_epsilon, false, x});
  streams_->Begin(stream);
  ReadStreams(next, x);
}

void ForwardPass::Advance(const Result& result, const InputWeights& next, const Matrix& x) {
  if (!streams_) {
    return ops_.AddNorm({stream_.Rows(0, x.rows), result.dense, result.routed,
                         config_.residual_multiplier, next.norm, config_.norm_epsilon, x});
  }
  streams_->Write(ops_.SublayerResult(result.dense, result.routed, x));
  ReadStreams(next, x);
}

void ForwardPass::ReadStreams(const InputWeights& next, const Matrix& x) {
  streams_->Read(next.streams, x);
  ops_.RmsNorm({x, next.norm, x.cols, config_.norm_epsilon, false, x});
}

Matrix ForwardPass::Logits(const int32_t* rows, int count) {
  const Matrix chosen = delta_.Rows(0, count);
  const Matrix logits = logits_.Rows(0, count);
  ops_.CopyRows({.count = count, .from = normed_, .from_rows = rows, .to = chosen});
  ops_.MatMul({.x = chosen, .weight = weights_.lm_head, .out = logits});
  if (config_.logits_divisor != 1) ops_.Scale({.x = logits, .divisor = config_.logits_divisor});
  return logits;
}

Matrix ForwardPass::FeedForward(const Matrix& x, const MlpWeights& weights, const RowGroups& groups,
                                const Matrix& out) {
  const Matrix inner = Matrix::Dense(inner_, out.dtype, out.rows, weights.gate.rows);
  ops_.GatedMatMul({x, weights.gate, weights.up, weights.gate_bias, weights.up_bias, groups, inner,
                    RoundTo(out.dtype, config_.swiglu_limit)});
  ops_.MatMul({inner,
               weights.down,
               weights.down_bias,
               {.offsets = groups.offsets, .expected_rows = groups.expected_rows},
               out});
  return out;
}

ForwardPass::Result ForwardPass::MixExperts(const Matrix& x, const MoeWeights& weights,
                                            const int32_t* token_ids, int32_t* expert_ids) {
  const MoeConfig& moe = config_.moe;
  const int top_k = moe.rule.top_k;
  const Matrix logits = gate_logits_.Rows(0, x.rows);
  // With other ranks, the exchange sorts the slots once all ranks' tokens have arrived.
  const DispatchArgs dispatch{expert_ids, x.rows,   top_k,     moe.experts,
                              offsets_,   sources_, slot_rows_};
  ops_.FusedRouter({{.x = x, .weight = weights.router, .out = logits},
                    {.logits = logits,
                     .bias = weights.router_bias,
                     .rule = moe.rule,
                     .weight_rounding = moe.router_is_fp32 ? DType::kF32 : precision_.gate_dtype(),
                     .expert_ids = expert_ids,
                     .weights = route_weights_,
                     .table = weights.expert_table,
                     .token_ids = token_ids},
                    exchange_ == nullptr ? dispatch : DispatchArgs{}});

  Result result{.routed = {expert_rows_.Rows(0, x.rows * top_k), expert_ids, route_weights_,
                           slot_rows_, top_k}};
  if (exchange_ == nullptr) {
    FeedForward(x, weights.experts, {offsets_, sources_}, result.routed.rows);
  } else {
    const ExpertExchange::Work work = exchange_->Scatter(x, expert_ids);
    FeedForward(work.x, weights.experts, work.groups, work.out);
    exchange_->Gather(work, result.routed);
  }
  if (moe.shared_width > 0) {
    result.dense = FeedForward(x, weights.shared, {}, delta_.Rows(0, x.rows));
  }
  return result;
}

}  // namespace lockstep
