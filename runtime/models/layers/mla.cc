// Latent attention: DeepSeek-V3, and with an indexer GLM-5.
//
// The cache holds one low-rank latent and one rotary key a token. The matrices that would expand
// the latent to each head's key and value are absorbed: the first is applied to the query, and the
// second to the output. So every head attends to the cached row itself, in prefill as in decode.

#include "runtime/models/attention.h"

namespace lockstep {
namespace {

// Each head of a dense matrix as a row.
Matrix ByHead(const Matrix& x, int heads) {
  return Matrix::Dense(x.data, x.dtype, x.rows * heads, x.cols / heads);
}

class LatentAttention final : public Attention {
 public:
  using Attention::Attention;

  void LayOut(Arena& arena, int tokens, int positions) override {
    const IndexerConfig& indexer = config_.indexer;
    const auto rows = [&](int cols) { return arena.Rows(tokens, cols, precision_.dtype); };
    down_ = rows(q_down_width() + config_.latent_width() + indexer.dim + indexer.heads).data;
    low_q_ = rows(config_.q_rank);
    q_ = rows(config_.q_width());
    absorbed_q_ = rows(config_.heads * config_.latent_width());
    attended_ = rows(config_.heads * config_.latent.kv_rank);
    values_ = rows(config_.heads * config_.latent.value_dim);
    index_q_ = rows(indexer.heads * indexer.dim);
    selected_ = arena.Array<int32_t>(int64_t{tokens} * std::min(indexer.top_k, positions));
  }

  void Run(const Turn& turn, const Matrix& x, const Matrix& out) override {
    const LatentWeights& weights = turn.weights.latent;
    const int rank = config_.latent.kv_rank;
    const Matrix down = Matrix::Dense(down_, x.dtype, x.rows, weights.down.rows);
    ops_.MatMul({.x = x, .weight = weights.down, .out = down});

    const Matrix q = Query(turn, down.Cols(0, q_down_width()));
    const Matrix key = down.Cols(q_down_width(), config_.latent_width());
    Normalize(key.Cols(0, rank), weights.kv_norm, key.Cols(0, rank));
    Rotate(turn, key, key.cols, rank);
    Cache(turn.batch, key, turn.cache.k);

    // While no query has more keys than top_k, a selection would take them all.
    const bool sparse =
        config_.indexer.top_k > 0 && turn.batch.attention.max_keys > config_.indexer.top_k;
    if (config_.reach[turn.layer].indexes) {
      const int first = q_down_width() + key.cols;
      Index(turn, down.Cols(first, down.cols - first), sparse);
    }

    const Matrix attended = attended_.Rows(0, x.rows);
    ops_.SparseAttention({.q = q,
                          .key_dim = key.cols,
                          .value_dim = rank,
                          .scale = config_.attention_scale,
                          .places = turn.batch.places(),
                          .distant = {turn.cache.k, turn.batch.attention.block_table},
                          .selected = sparse ? selected_ : nullptr,
                          .top_k = config_.indexer.top_k,
                          .out = attended});
    const Matrix values = values_.Rows(0, x.rows);
    ops_.BlockMatMul({attended, rank, weights.value_up, values, config_.latent.value_dim});
    ops_.MatMul({.x = values, .weight = weights.output, .out = out});
  }

 private:
  int q_down_width() const { return config_.q_rank > 0 ? config_.q_rank : config_.q_width(); }

  // Each head gets the shape of a cached row.
  Matrix Query(const Turn& turn, const Matrix& down) {
    const LatentWeights& weights = turn.weights.latent;
    const Matrix q = q_.Rows(0, down.rows);
    if (config_.q_rank > 0) {
      Normalize(down, weights.q_norm, low_q_.Rows(0, q.rows));
      ops_.MatMul({.x = low_q_.Rows(0, q.rows), .weight = weights.q_up, .out = q});
    } else {
      ops_.CopyRows({.count = q.rows, .from = down, .to = q});
    }
    const int plain = config_.latent.plain_dim;
    const int rotary = config_.rope.rotary_dim();
    Rotate(turn, q, config_.head_dim, plain);

    const Matrix absorbed = absorbed_q_.Rows(0, q.rows);
    ops_.BlockMatMul({q, config_.head_dim, weights.key_up, absorbed, config_.latent_width()});
    ops_.CopyRows({.count = q.rows * config_.heads,
                   .from = ByHead(q, config_.heads).Cols(plain, rotary),
                   .to = ByHead(absorbed, config_.heads).Cols(config_.latent.kv_rank, rotary)});
    return absorbed;
  }

  // `down` is the indexer's key and its heads' weights.
  void Index(const Turn& turn, const Matrix& down, bool select) {
    const LatentWeights& weights = turn.weights.latent;
    const IndexerConfig& indexer = config_.indexer;
    const Matrix key = down.Cols(0, indexer.dim);
    ops_.LayerNorm({key, weights.index_norm, weights.index_bias, LatentConfig::kNormEpsilon, key});
    Rotate(turn, key, indexer.dim, 0);
    Cache(turn.batch, key, turn.cache.index_keys);
    if (!select) return;

    const Matrix q = index_q_.Rows(0, down.rows);
    ops_.MatMul({.x = low_q_.Rows(0, q.rows), .weight = weights.index_q, .out = q});
    Rotate(turn, q, indexer.dim, 0);
    ops_.Select({.q = q,
                 .weights = down.Cols(indexer.dim, indexer.heads),
                 .keys = {turn.cache.index_keys, turn.batch.attention.block_table},
                 .places = turn.batch.places(),
                 .top_k = indexer.top_k,
                 .selected = selected_});
  }

  void Normalize(const Matrix& x, const float* weight, const Matrix& out) {
    ops_.RmsNorm(
        {x, weight, x.cols, LatentConfig::kNormEpsilon, precision_.high_precision_norm, out});
  }

  void Rotate(const Turn& turn, const Matrix& x, int head_dim, int first) {
    ops_.Rope({x,
               head_dim,
               config_.rope.rotary_dim(),
               turn.batch.positions,
               turn.rope_table,
               precision_.rope_fp32,
               x,
               {.first = first, .interleaved = config_.latent.adjacent_rope}});
  }

  void Cache(const TokenBatch& batch, const Matrix& rows, const Matrix& cache) {
    ops_.CopyRows({.count = rows.rows, .from = rows, .to = cache, .to_rows = batch.cache_rows});
    batch.CopyWithin(ops_, cache);
  }

  void* down_ = nullptr;  // Its width depends on the layer.
  Matrix low_q_, q_, absorbed_q_, attended_, values_, index_q_;
  int32_t* selected_ = nullptr;
};

}  // namespace

std::unique_ptr<Attention> MakeLatentAttention(Ops& ops, const ModelConfig& config,
                                               Precision precision) {
  return std::make_unique<LatentAttention>(ops, config, precision);
}

}  // namespace lockstep
