// Multi-head latent attention (MLA), and with an indexer DeepSeek sparse attention (DSA).
//
// The cache holds one low-rank latent and one rotary key a token. The matrices that would expand
// the latent to each head's key and value are absorbed: the first is applied to the query, and the
// second to the output. So every head attends to the cached row itself, in prefill as in decode.
//
// Tensor-parallel ranks divide the heads. Each has the whole cache, and any indexer.
#include "runtime/models/layers/indexer.h"
#include "runtime/models/layers/linear.h"
#include "runtime/models/layers/sublayer.h"

namespace lockstep {
namespace {

// Each head of a dense matrix as a row.
Matrix ByHead(const Matrix& x, int heads) {
  return Matrix::Dense(x.data, x.dtype, x.rows * heads, x.cols / heads);
}

class MlaLayer final : public Sublayer {
 public:
  explicit MlaLayer(const Mla& spec) : spec_(spec) {}

  void Declare(Builder& builder, int index) override {
    TableBuilder& add = builder.tensors;
    const std::string prefix = builder.spec.LayerPrefix(index) + "self_attn.";
    const Extent q{spec_.heads * spec_.qk_head_dim(),
                   "num_attention_heads * (qk_nope_head_dim + qk_rope_head_dim)"};
    const Extent q_rank = builder.Width({spec_.q_lora_rank, "q_lora_rank"});
    const Extent kv_rank =
        builder.Width({spec_.kv_lora_rank, "kv_lora_rank"}, &ShapeLimits::max_value_dim);
    builder.Width({spec_.qk_nope_head_dim, "qk_nope_head_dim"});
    builder.Width({spec_.v_head_dim, "v_head_dim"});
    const Extent key =
        builder.Width({key_dim(), "kv_lora_rank + qk_rope_head_dim"}, &ShapeLimits::max_key_dim);
    split_ = Partition::Even(spec_.heads, builder.layout, 1);
    heads_ = split_.Own(spec_.heads);
    absorbed_columns_ = split_ * key.size;
    attended_columns_ = split_ * kv_rank.size;
    const Partition q_columns = split_ * spec_.qk_head_dim();

    Linear::Parts down = {{prefix + "q_proj", q}, {prefix + "kv_a_proj_with_mqa", key}};
    if (q_rank.size > 0) {
      down[0] = {prefix + "q_a_proj", q_rank};
      q_norm_ = add.Norm(prefix + "q_a_layernorm", q_rank);
      q_up_ = Linear(builder, {{prefix + "q_b_proj", q}}, q_rank, q_columns);
    }
    if (spec_.indexer) {
      DeclareIndexer(builder, index, *spec_.indexer, q_rank, down);
    } else if (spec_.top_k > 0) {
      add.LeaveUnused(prefix + "indexer");  // transformers 5.10 and earlier save one
    }
    Partition down_columns;
    if (q_rank.size == 0) {
      down_columns = q_columns;
      for (const TableBuilder::Part& part : std::span(down).subspan(1)) {
        down_columns = down_columns + Partition::Replicated(part.rows.size, builder.layout);
      }
    }
    down_proj_ = Linear(builder, down, builder.hidden, down_columns);
    kv_norm_ = add.Norm(prefix + "kv_a_layernorm", kv_rank);
    DeclareKvUp(builder, prefix + "kv_b_proj.weight", kv_rank);
    const Extent values{spec_.heads * spec_.v_head_dim, "num_attention_heads * v_head_dim"};
    o_proj_ = ColumnParallelLinear(builder, prefix + "o_proj", values);

    const RoundingPlan& rounding = builder.rounding;
    high_precision_norm_ = rounding.qk_norm_high_precision;
    q_rotary_ = Rotary(builder, index, spec_.qk_head_dim(), spec_.qk_nope_head_dim,
                       spec_.interleaved_rope, rounding.rope);
    key_rotary_ =
        Rotary(builder, index, key.size, kv_rank.size, spec_.interleaved_rope, rounding.rope);
    keys_ = builder.declared.cache.Add(FullAttention(), {key.size, rounding.activations});
    down_ = builder.Rows(down_proj_.outputs());
    low_q_ = builder.Rows(q_rank.size);
    q_ = builder.Rows(q_columns.Own(q.size));
    absorbed_q_ = builder.Rows(heads_ * key.size);
    attended_ = builder.Rows(heads_ * kv_rank.size);
    values_ = builder.Rows(values.size);
    gather_ = builder.Gather(split_ * spec_.v_head_dim);
    if (spec_.top_k > 0) {
      selected_ = builder.SharedArray(absl::StrCat("a selection of ", spec_.top_k),
                                      SelectionSize(builder.capacity, spec_.top_k));
    }
  }

  Result Run(const Pass& pass, const Matrix& x, const Matrix& out) const override {
    Ops& ops = pass.ops;
    const int rank = spec_.kv_lora_rank;
    const int q_cols = spec_.q_lora_rank > 0 ? spec_.q_lora_rank : q_.cols;
    const Matrix down = down_proj_.Run(ops, x, down_);
    const Matrix q = Query(pass, down.Cols(0, q_cols));
    pass.Trace("q", q, absorbed_columns_);

    const Matrix key = down.Cols(q_cols, key_dim());
    Normalize(ops, key.Cols(0, rank), kv_norm_, key.Cols(0, rank));
    key_rotary_.Run(ops, key, pass.batch.positions.data, key);
    pass.Store(keys_, key);
    pass.Trace("kv", keys_);

    // While no query has more keys than top_k, a selection would take them all.
    const bool sparse = spec_.top_k > 0 && pass.batch.max_keys > spec_.top_k;
    if (spec_.indexer) {
      const int first = q_cols + key.cols;
      Index(pass, *spec_.indexer, down.Cols(first, down.cols - first), sparse);
    }
    const Matrix attended = attended_.Rows(0, x.rows);
    ops.SparseAttention({.q = q,
                         .key_dim = key.cols,
                         .value_dim = rank,
                         .scale = spec_.scale,
                         .places = pass.batch.places(),
                         .distant = pass.Paged(keys_),
                         .selected = sparse ? selected_ : nullptr,
                         .top_k = spec_.top_k,
                         .out = attended});
    pass.Trace("context", attended, attended_columns_);
    const Matrix values = values_.Rows(0, x.rows);
    value_up_.RunBlocks(ops, attended, gather_.Own(values));
    gather_.Run(ops, values);
    return {o_proj_.Run(ops, values, out)};
  }

 private:
  int key_dim() const { return spec_.kv_lora_rank + spec_.qk_rope_head_dim; }

  // Its key and its heads' weights join `down`.
  void DeclareIndexer(Builder& builder, int index, const IndexerSpec& spec, const Extent& q_rank,
                      Linear::Parts& down) {
    const std::string prefix = builder.spec.LayerPrefix(index) + "self_attn.indexer.";
    const RoundingPlan& rounding = builder.rounding;
    const IndexerExtents extents(builder, spec);
    down.push_back({prefix + "wk", extents.key});
    down.push_back({prefix + "weights_proj", extents.heads});
    indexer_ = {
        .q_proj = Linear(builder, {{prefix + "wq_b", extents.q}}, q_rank),
        .rotary = Rotary(builder, index, spec.dim, 0, spec.interleaved_rope, rounding.rope),
        .q = builder.Rows(extents.q.size),
        .keys = builder.declared.cache.Add(FullAttention(), {spec.dim, rounding.activations})};
    index_norm_ = builder.tensors.Norm(prefix + "k_norm", extents.key);
    index_bias_ = builder.tensors.Bias(prefix + "k_norm", extents.key);
  }

  // One tensor holds each head's two matrices. The key's is kept transposed, since it is applied to
  // the query.
  void DeclareKvUp(Builder& builder, const std::string& name, const Extent& kv_rank) {
    TableBuilder& add = builder.tensors;
    const Weight key_up = add.NewWeight(heads_, kv_rank.size, spec_.qk_nope_head_dim);
    const Weight value_up = add.NewWeight(heads_, spec_.v_head_dim, kv_rank.size);
    const Extent rows{spec_.heads * (spec_.qk_nope_head_dim + spec_.v_head_dim),
                      "num_attention_heads * (qk_nope_head_dim + v_head_dim)"};
    const int head_rows = rows.size / spec_.heads;
    Slot slot = TableBuilder::MatrixSlot(name, value_up, 0, 0, rows.size, split_ * head_rows);
    slot.group_rows = head_rows;
    slot.transposed = key_up;
    add.Add({rows, kv_rank}, slot);
    key_up_ = Linear(builder, key_up, nullptr, {GemmShape::Kind::kBlockDiagonal});
    value_up_ = Linear(builder, value_up, nullptr, {GemmShape::Kind::kBlockDiagonal});
  }

  // Each head gets the shape of a cached row.
  Matrix Query(const Pass& pass, const Matrix& down) const {
    Ops& ops = pass.ops;
    const Matrix q = q_.Rows(0, down.rows);
    if (spec_.q_lora_rank > 0) {
      Normalize(ops, down, q_norm_, low_q_.Rows(0, q.rows));
      pass.Trace("q_latent", low_q_);
      q_up_.Run(ops, low_q_.Rows(0, q.rows), q);
    } else {
      ops.CopyRows({.count = q.rows, .from = down, .to = q});
    }
    q_rotary_.Run(ops, q, pass.batch.positions.data, q);
    const Matrix absorbed = key_up_.RunBlocks(ops, q, absorbed_q_);
    const int rotary = spec_.qk_rope_head_dim;
    ops.CopyRows({.count = q.rows * heads_,
                  .from = ByHead(q, heads_).Cols(spec_.qk_nope_head_dim, rotary),
                  .to = ByHead(absorbed, heads_).Cols(spec_.kv_lora_rank, rotary)});
    return absorbed;
  }

  // `down` is the indexer's key and its heads' weights.
  void Index(const Pass& pass, const IndexerSpec& spec, const Matrix& down, bool select) const {
    const Matrix key = down.Cols(0, spec.dim);
    pass.ops.LayerNorm({key, index_norm_, index_bias_, Mla::kNormEpsilon, key});
    indexer_.rotary.Run(pass.ops, key, pass.batch.positions.data, key);
    pass.Store(indexer_.keys, key);
    const Matrix weights = down.Cols(spec.dim, spec.heads);
    if (select) indexer_.Select(pass, low_q_.Rows(0, down.rows), weights, spec.top_k, selected_);
    indexer_.Trace(pass, weights, spec.top_k, selected_);
  }

  void Normalize(Ops& ops, const Matrix& x, const float* weight, const Matrix& out) const {
    ops.RmsNorm({x, weight, x.cols, Mla::kNormEpsilon, high_precision_norm_, out});
  }

  const Mla spec_;
  Partition split_;  // of the heads
  int heads_ = 0;    // of this rank
  Partition absorbed_columns_, attended_columns_;
  Linear down_proj_;  // to q, the latent and the rotary key, and any indexer's key and weights
  Linear q_up_, key_up_, value_up_;
  ColumnParallelLinear o_proj_;
  const float *q_norm_ = nullptr, *kv_norm_ = nullptr;
  bool high_precision_norm_ = false;
  Rotary q_rotary_, key_rotary_;
  ColumnId keys_;
  Indexer indexer_;
  const float *index_norm_ = nullptr, *index_bias_ = nullptr;
  int32_t* selected_ = nullptr;
  Matrix down_, low_q_, q_, absorbed_q_, attended_, values_;
  ColumnGather gather_;
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const Mla& spec) { return std::make_unique<MlaLayer>(spec); }

}  // namespace lockstep
