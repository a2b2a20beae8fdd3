// Grouped-query attention over the whole past: Qwen, GLM-4.5, Granite and Llama.

#include "runtime/models/attention.h"

namespace lockstep {
namespace {

class GroupedAttention final : public Attention {
 public:
  using Attention::Attention;

  void LayOut(Arena& arena, int tokens, int /*positions*/) override {
    qkv_ = arena.Rows(tokens, config_.q_width() + 2 * config_.kv_width(), precision_.dtype);
    wide_k_ =
        arena.Rows(precision_.high_precision_norm ? tokens : 0, config_.kv_width(), DType::kF32);
    attended_ = arena.Rows(tokens, config_.q_width(), precision_.dtype);
  }

  void Run(const Turn& turn, const Matrix& x, const Matrix& out) override {
    const GroupedWeights& weights = turn.weights.grouped;
    const Matrix qkv = qkv_.Rows(0, x.rows);
    const Matrix q = qkv.Cols(0, config_.q_width());
    const Matrix k = qkv.Cols(q.cols, config_.kv_width());
    const Matrix v = qkv.Cols(q.cols + k.cols, config_.kv_width());
    ops_.ProjectQkv({{.x = x, .weight = weights.qkv, .bias = weights.qkv_bias, .out = qkv},
                     {.q = q,
                      .k = k,
                      .v = v,
                      .head_dim = config_.head_dim,
                      .q_norm = weights.q_norm,
                      .k_norm = weights.k_norm,
                      .epsilon = config_.norm_epsilon,
                      .high_precision = precision_.high_precision_norm,
                      .k_fp32 = wide_k_.Rows(0, x.rows),
                      .rotary_dim = config_.rope.rotary_dim(),
                      .positions = turn.batch.positions,
                      .table = turn.rope_table,
                      .rope_fp32 = precision_.rope_fp32,
                      .k_cache = turn.cache.k,
                      .v_cache = turn.cache.v,
                      .cache_rows = turn.batch.cache_rows}});
    turn.batch.CopyWithin(ops_, turn.cache.k);
    turn.batch.CopyWithin(ops_, turn.cache.v);

    const Matrix attended = attended_.Rows(0, x.rows);
    ops_.Attention({.q = q,
                    .k = turn.cache.k,
                    .v = turn.cache.v,
                    .head_dim = config_.head_dim,
                    .scale = config_.attention_scale,
                    .batch = turn.batch.attention,
                    .out = attended});
    ops_.MatMul({.x = attended, .weight = weights.output, .bias = weights.output_bias, .out = out});
  }

 private:
  Matrix qkv_, wide_k_, attended_;
};

}  // namespace

std::unique_ptr<Attention> MakeGroupedAttention(Ops& ops, const ModelConfig& config,
                                                Precision precision) {
  return std::make_unique<GroupedAttention>(ops, config, precision);
}

}  // namespace lockstep
