// DeepSeek-V4's attention: a sliding window, and entries that compress the whole past.
//
// One row is the key and the value of every head, so the output is rotated back. A compressor has
// no state of its own: each token's values and gates stay in the window pool, and the last token of
// a run pools them. So an unfinished run survives whatever the keys survive.

#include "runtime/models/attention.h"

namespace lockstep {
namespace {

class WindowedAttention final : public Attention {
 public:
  using Attention::Attention;

  void LayOut(Arena& arena, int tokens, int positions) override {
    const IndexerConfig& indexer = config_.indexer;
    const auto rows = [&](int cols) { return arena.Rows(tokens, cols, precision_.dtype); };
    const int key_dim = std::max(config_.head_dim, indexer.dim);
    down_ = rows(config_.q_rank + config_.head_dim + indexer.heads).data;
    low_q_ = rows(config_.q_rank);
    q_ = rows(config_.q_width());
    attended_ = rows(config_.q_width());
    low_out_ = rows(config_.windowed.output_groups * config_.windowed.output_rank);
    index_q_ = rows(indexer.heads * indexer.dim);
    key_ = rows(key_dim);
    raw_key_ = arena.Rows(tokens, key_dim, precision_.kv_dtype());
    unpooled_ = arena.Rows(tokens, 4 * (config_.head_dim + indexer.dim), precision_.kv_dtype());
    first_positions_ = arena.Array<int32_t>(tokens);
    entry_rows_ = arena.Array<int32_t>(tokens);
    selected_ = arena.Array<int32_t>(int64_t{tokens} * std::min(indexer.top_k, positions));
  }

  void Run(const Turn& turn, const Matrix& x, const Matrix& out) override {
    const WindowedWeights& weights = turn.weights.windowed;
    const TokenBatch& batch = turn.batch;
    const int dim = config_.head_dim;
    const Matrix down = Matrix::Dense(down_, x.dtype, x.rows, weights.down.rows);
    ops_.MatMul({.x = x, .weight = weights.down, .out = down});

    const Matrix low_q = low_q_.Rows(0, x.rows);
    const Matrix q = q_.Rows(0, x.rows);
    Normalize(down.Cols(0, config_.q_rank), weights.q_norm, config_.q_rank, low_q);
    ops_.MatMul({.x = low_q, .weight = weights.q_up, .out = q});
    Normalize(q, nullptr, dim, q);
    Rotate(turn, q, dim, batch.positions, precision_.rope_fp32, q);
    CacheKey(turn, down.Cols(config_.q_rank, dim), weights.kv_norm, batch.positions,
             turn.cache.recent, batch.window_rows);

    const Reach reach = config_.reach[turn.layer];
    if (reach.ratio > 0) Compress(turn, x);
    // While no query has more entries than top_k, a selection would take them all.
    const bool sparse =
        reach.indexes && batch.attention.max_keys / reach.ratio > config_.indexer.top_k;
    if (sparse) Select(turn, low_q, down.Cols(config_.q_rank + dim, config_.indexer.heads));

    const Matrix attended = attended_.Rows(0, x.rows);
    ops_.SparseAttention({.q = q,
                          .key_dim = dim,
                          .value_dim = dim,
                          .scale = config_.attention_scale,
                          .places = batch.places(),
                          .distant = Entries(turn, turn.cache.k),
                          .selected = sparse ? selected_ : nullptr,
                          .top_k = config_.indexer.top_k,
                          .recent = {turn.cache.recent, batch.window_block_table},
                          .window = config_.windowed.window,
                          .sinks = weights.sinks,
                          .out = attended});
    Rotate(turn, attended, dim, batch.positions, precision_.rope_fp32, attended, /*inverse=*/true);

    const Weight& groups = weights.output_down;
    const Matrix low_out = low_out_.Rows(0, x.rows);
    ops_.BlockMatMul({attended, groups.cols, groups, low_out, groups.rows});
    ops_.MatMul({.x = low_out, .weight = weights.output, .out = out});
  }

 private:
  // Makes the entries whose last tokens are in the batch, for attention and for the indexer.
  void Compress(const Turn& turn, const Matrix& x) {
    const WindowedWeights& weights = turn.weights.windowed;
    const Matrix& kept = turn.cache.unpooled;
    const Matrix fresh = unpooled_.Rows(0, x.rows).Cols(0, kept.cols);
    ops_.MatMul({.x = x, .weight = weights.compress, .out = fresh});
    ops_.CopyRows({.count = x.rows, .from = fresh, .to = kept, .to_rows = turn.batch.window_rows});

    const bool overlaps = config_.reach[turn.layer].indexes;
    int col = 0;
    for (const auto& [compressor, cache] : {std::pair{weights.compressor, turn.cache.k},
                                            {weights.index_compressor, turn.cache.index_keys}}) {
      if (cache.cols == 0) continue;
      const int width = overlaps ? 2 * cache.cols : cache.cols;
      const Matrix pooled = raw_key_.Rows(0, x.rows).Cols(0, cache.cols);
      ops_.Pool({.values = {kept.Cols(col, width), turn.batch.window_block_table},
                 .gates = kept.Cols(col + width, width),
                 .bias = compressor.position_bias,
                 .places = turn.batch.places(),
                 .entries = Entries(turn, cache),
                 .out = pooled,
                 .first_positions = first_positions_,
                 .entry_rows = entry_rows_});
      CacheKey(turn, pooled, compressor.norm, first_positions_, cache, entry_rows_);
      col += 2 * width;
    }
  }

  void Select(const Turn& turn, const Matrix& low_q, const Matrix& head_weights) {
    const Matrix q = index_q_.Rows(0, low_q.rows);
    ops_.MatMul({.x = low_q, .weight = turn.weights.windowed.index_q, .out = q});
    Rotate(turn, q, config_.indexer.dim, turn.batch.positions, precision_.rope_fp32, q);
    ops_.Select({.q = q,
                 .weights = head_weights,
                 .keys = Entries(turn, turn.cache.index_keys),
                 .places = turn.batch.places(),
                 .top_k = config_.indexer.top_k,
                 .selected = selected_});
  }

  // With the high-precision norm a key stays fp32 until it has been rotated.
  void CacheKey(const Turn& turn, const Matrix& raw, const float* norm, const int32_t* positions,
                const Matrix& cache, const int32_t* rows) {
    const Matrix normed = raw_key_.Rows(0, raw.rows).Cols(0, raw.cols);
    const Matrix key = key_.Rows(0, raw.rows).Cols(0, raw.cols);
    Normalize(raw, norm, raw.cols, normed);
    Rotate(turn, normed, key.cols, positions,
           precision_.rope_fp32 || precision_.high_precision_norm, key);
    ops_.CopyRows({.count = key.rows, .from = key, .to = cache, .to_rows = rows});
  }

  void Normalize(const Matrix& x, const float* weight, int width, const Matrix& out) {
    ops_.RmsNorm({x, weight, width, config_.norm_epsilon, precision_.high_precision_norm, out});
  }

  // This family always rotates in fp32, and only the table has a choice.
  void Rotate(const Turn& turn, const Matrix& x, int head_dim, const int32_t* positions,
              bool wide_table, const Matrix& out, bool inverse = false) {
    const int rotary = config_.rope.rotary_dim();
    const RopeForm form{.first = head_dim - rotary,
                        .interleaved = true,
                        .downcast_table = !wide_table,
                        .inverse = inverse};
    ops_.Rope({x, head_dim, rotary, positions, turn.rope_table, /*fp32=*/true, out, form});
  }

  PagedRows Entries(const Turn& turn, const Matrix& rows) const {
    return {rows, turn.batch.attention.block_table, std::max(config_.reach[turn.layer].ratio, 1),
            turn.cache.tokens_per_row};
  }

  void* down_ = nullptr;  // Its width depends on the layer.
  Matrix low_q_, q_, attended_, low_out_, index_q_;
  Matrix unpooled_, raw_key_, key_;
  int32_t *first_positions_ = nullptr, *entry_rows_ = nullptr, *selected_ = nullptr;
};

}  // namespace

std::unique_ptr<Attention> MakeWindowedAttention(Ops& ops, const ModelConfig& config,
                                                 Precision precision) {
  return std::make_unique<WindowedAttention>(ops, config, precision);
}

}  // namespace lockstep
