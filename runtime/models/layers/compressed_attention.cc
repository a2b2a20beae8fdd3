// DeepSeek-V4's attention (CSA and HCA): a sliding window, and entries that compress the whole
// past.
//
// One row is the key and the value of every head, so the output is rotated back. A compressor has
// no state of its own: each token's values and gates stay in the window's cache group, and the last
// token of a run pools them. So an unfinished run survives whatever the keys survive.
//
// Tensor-parallel ranks divide the heads. Each has the whole cache, its compressors and any
// indexer.
#include <algorithm>

#include "runtime/models/layers/indexer.h"
#include "runtime/models/layers/linear.h"
#include "runtime/models/layers/sublayer.h"

namespace lockstep {
namespace {

class CompressedAttentionLayer final : public Sublayer {
 public:
  explicit CompressedAttentionLayer(const CompressedAttention& spec) : spec_(spec) {}

  void Declare(Builder& builder, int index) override {
    TableBuilder& add = builder.tensors;
    const std::string prefix = builder.spec.LayerPrefix(index) + "self_attn.";
    const Extent q_rank = builder.Width({spec_.q_lora_rank, "q_lora_rank"});
    const Extent head = builder.Width({spec_.head_dim, "head_dim"}, &ShapeLimits::max_value_dim);
    const Extent q{spec_.heads * head.size, "num_attention_heads * head_dim"};
    const RoundingPlan& rounding = builder.rounding;
    epsilon_ = builder.spec.layer(index).norm.epsilon;
    high_precision_norm_ = rounding.qk_norm_high_precision;
    rotary_ = RotaryOf(builder, index, head.size, rounding.rope);
    // A rank has the heads of its own output groups if it can, and otherwise gathers them all.
    const int output_groups = spec_.output_groups;
    const Partition groups = Partition::Even(output_groups, builder.layout, 1);
    const bool by_group = builder.layout.tp <= output_groups && spec_.heads % output_groups == 0;
    const Partition heads = by_group ? groups * (spec_.heads / output_groups)
                                     : Partition::Even(spec_.heads, builder.layout, 1);
    q_columns_ = heads * head.size;

    Linear::Parts down = {{prefix + "q_a_proj", q_rank}, {prefix + "kv_proj", head}};
    q_norm_ = add.Norm(prefix + "q_a_norm", q_rank);
    q_up_ = Linear(builder, {{prefix + "q_b_proj", q}}, q_rank, q_columns_);
    recent_ = DeclareKey(builder, index, prefix, head, window(), 1);
    sinks_ = add.Fp32(prefix + "sinks", {{spec_.heads, "num_attention_heads"}}, heads);
    compressors_.clear();
    if (spec_.ratio > 0) DeclareCompressors(builder, index, head, q_rank, down);
    down_proj_ = Linear(builder, down, builder.hidden);

    DeclareOutput(builder, prefix, q, groups);

    down_ = builder.Rows(down_proj_.outputs());
    low_q_ = builder.Rows(q_rank.size);
    q_ = builder.Rows(q_up_.outputs());
    context_ = builder.Rows(by_group ? q_.cols : q.size);
    context_gather_ = builder.Gather(by_group ? Partition() : q_columns_);
    grouped_ = by_group ? Shard{0, q_.cols} : (groups * (q.size / output_groups)).OwnRun(q.size);
  }

  Result Run(const Pass& pass, const Matrix& x, const Matrix& out) const override {
    Ops& ops = pass.ops;
    const int32_t* positions = pass.batch.positions.data;
    const int dim = spec_.head_dim, q_rank = spec_.q_lora_rank;
    const Matrix down = down_proj_.Run(ops, x, down_);

    const Matrix low_q = low_q_.Rows(0, x.rows);
    Normalize(ops, down.Cols(0, q_rank), q_norm_, q_rank, low_q);
    pass.Trace("q_latent", low_q);
    const Matrix q = q_up_.Run(ops, low_q, q_);
    Normalize(ops, q, nullptr, dim, q);
    rotary_.Run(ops, q, positions, q);
    pass.Trace("q", q, q_columns_);
    StoreKey(pass, recent_, down.Cols(q_rank, dim), positions,
             pass.inputs(recent_.column).slots.data);
    pass.Trace("kv", recent_.column);

    if (spec_.ratio > 0) {
      Compress(pass, x);
      pass.Trace("compressed_kv", compressors_[0].key.column);
    }
    // While no query has more entries than top_k, a selection would take them all.
    const IndexerSpec indexer = spec_.indexer.value_or(IndexerSpec());
    const bool sparse = spec_.indexer && pass.batch.max_keys / spec_.ratio > indexer.top_k;
    if (spec_.indexer) {
      const Matrix weights = down.Cols(q_rank + dim, indexer.heads);
      if (sparse) indexer_.Select(pass, low_q, weights, indexer.top_k, selected_);
      indexer_.Trace(pass, weights, indexer.top_k, selected_);
    }
    const Matrix context = context_.Rows(0, x.rows), attended = context_gather_.Own(context);
    ops.SparseAttention(
        {.q = q,
         .key_dim = dim,
         .value_dim = dim,
         .scale = spec_.scale,
         .places = pass.batch.places(),
         .distant = spec_.ratio > 0 ? pass.Paged(compressors_[0].key.column) : PagedRows(),
         .selected = sparse ? selected_ : nullptr,
         .top_k = indexer.top_k,
         .recent = pass.Paged(recent_.column),
         .window = spec_.window,
         .sinks = sinks_,
         .out = attended});
    rotary_.Run(ops, attended, positions, attended, /*inverse=*/true);
    pass.Trace("context", attended, q_columns_);
    context_gather_.Run(ops, context);

    const Matrix low_out = low_out_.Rows(0, x.rows);
    o_down_.RunBlocks(ops, context.Cols(grouped_.first, grouped_.count), low_gather_.Own(low_out));
    low_gather_.Run(ops, low_out);
    return {o_up_.Run(ops, low_out, out)};
  }

 private:
  // A key on its way to the cache: it is normalised into `normed`, and rotated into `rotated`.
  struct Key {
    const float* norm = nullptr;
    Rotary rotary;
    ColumnId column;
    Matrix normed, rotated;
  };

  struct Compressor {
    const float* position_bias = nullptr;
    Key key;
  };

  // With an indexer, each run of tokens overlaps the one before it.
  int overlap() const { return spec_.indexer ? 2 : 1; }
  SlidingWindow window() const {
    return {std::max({spec_.window, spec_.ratio * overlap(), 2}) - 1};
  }

  // The last channels of a head rotate.
  static Rotary RotaryOf(const Builder& builder, int index, int dim, RoundingPlan::Rope rounding,
                         bool interleaved = true) {
    const int rotary = builder.spec.ropes[builder.spec.layer(index).rope_index].rotary_dim();
    return {builder, index, dim, dim - rotary, interleaved, rounding};
  }

  static Key DeclareKey(Builder& builder, int index, const std::string& prefix, const Extent& dim,
                        const CacheGroupSpec::Kind& kind, int ratio, bool interleaved = true) {
    const RoundingPlan& rounding = builder.rounding;
    return {.norm = builder.tensors.Norm(prefix + "kv_norm", dim),
            .rotary = RotaryOf(builder, index, dim.size, rounding.key_rope, interleaved),
            .column = builder.declared.cache.Add(kind, {dim.size, rounding.activations, ratio}),
            .normed = builder.Rows(dim.size, rounding.unrotated_key),
            .rotated = builder.Rows(dim.size)};
  }

  // Each group of heads is projected to a low rank, and then all of them to the hidden size.
  void DeclareOutput(Builder& builder, const std::string& prefix, const Extent& q,
                     const Partition& groups) {
    TableBuilder& add = builder.tensors;
    const int count = spec_.output_groups,
              rank = builder.Width({spec_.output_rank, "o_lora_rank"}).size;
    const Extent low{count * rank, "o_groups * o_lora_rank"};
    const Extent group = builder.Width({q.size / count, q.origin + " / o_groups"});
    const Weight weight = add.NewWeight(groups.Own(count), rank, group.size);
    Slot slot =
        TableBuilder::MatrixSlot(prefix + "o_a_proj.weight", weight, 0, 0, low.size, groups * rank);
    if (count > 1) slot.group_rows = rank;
    add.Add({low, group}, slot);
    o_down_ = Linear(builder, weight, nullptr, {GemmShape::Kind::kBlockDiagonal});
    low_out_ = builder.Rows(low.size);
    low_gather_ = builder.Gather(groups * rank);
    o_up_ = ColumnParallelLinear(builder, prefix + "o_b_proj", low);
  }

  // One makes the entries for attention, and another those for any indexer, whose heads' weights
  // join `down`.
  void DeclareCompressors(Builder& builder, int index, const Extent& head, const Extent& q_rank,
                          Linear::Parts& down) {
    Linear::Parts projections;
    const auto declare = [&](const std::string& prefix, const Extent& key, bool interleaved) {
      const Extent width = spec_.indexer ? Extent{2 * key.size, "2 * " + key.origin} : key;
      projections.push_back({prefix + "kv_proj", width});
      projections.push_back({prefix + "gate_proj", width});
      compressors_.push_back(
          {builder.tensors.Fp32(prefix + "position_bias", {{spec_.ratio, "compress_rates"}, width}),
           DeclareKey(builder, index, prefix, key, FullAttention(), spec_.ratio, interleaved)});
    };
    const std::string prefix = builder.spec.LayerPrefix(index) + "self_attn.compressor.";
    Arena& scratch = builder.memory.scratch;
    declare(prefix, head, /*interleaved=*/true);
    if (spec_.indexer) {
      const IndexerExtents extents(builder, *spec_.indexer);
      const bool interleaved = spec_.indexer->interleaved_rope;
      declare(prefix + "indexer.", extents.key, interleaved);
      indexer_ = {
          .q_proj = Linear(builder, {{prefix + "indexer.q_b_proj", extents.q}}, q_rank),
          .rotary = RotaryOf(builder, index, extents.key.size, builder.rounding.rope, interleaved),
          .q = builder.Rows(extents.q.size),
          .keys = compressors_.back().key.column};
      down.push_back({prefix + "indexer.scorer.weights_proj", extents.heads});
      selected_ = scratch.Array<int32_t>(SelectionSize(builder.capacity, spec_.indexer->top_k));
    }
    const DType dtype = builder.rounding.unrotated_key;
    compress_ = Linear(builder, projections, builder.hidden);
    unpooled_column_ = builder.declared.cache.Add(window(), {compress_.outputs(), dtype});
    unpooled_ = builder.Rows(compress_.outputs(), dtype);
    first_positions_ = scratch.Array<int32_t>(builder.capacity.tokens);
    entry_rows_ = scratch.Array<int32_t>(builder.capacity.tokens);
  }

  // Makes the entries whose last tokens are in the batch.
  void Compress(const Pass& pass, const Matrix& x) const {
    pass.Store(unpooled_column_, compress_.Run(pass.ops, x, unpooled_));
    const PagedRows unpooled = pass.Paged(unpooled_column_);
    int col = 0;
    for (const auto& [position_bias, key] : compressors_) {
      const Matrix pooled = key.normed.Rows(0, x.rows);
      const int width = overlap() * pooled.cols;
      pass.ops.Pool({.values = {unpooled.rows.Cols(col, width), unpooled.block_table},
                     .gates = unpooled.rows.Cols(col + width, width),
                     .bias = position_bias,
                     .places = pass.batch.places(),
                     .entries = pass.Paged(key.column),
                     .out = pooled,
                     .first_positions = first_positions_,
                     .entry_rows = entry_rows_});
      StoreKey(pass, key, pooled, first_positions_, entry_rows_);
      col += 2 * width;
    }
  }

  void StoreKey(const Pass& pass, const Key& key, const Matrix& raw, const int32_t* positions,
                const int32_t* rows) const {
    const Matrix normed = key.normed.Rows(0, raw.rows), rotated = key.rotated.Rows(0, raw.rows);
    Normalize(pass.ops, raw, key.norm, raw.cols, normed);
    key.rotary.Run(pass.ops, normed, positions, rotated);
    pass.ops.CopyRows(
        {.count = raw.rows, .from = rotated, .to = pass.cache[key.column].rows, .to_rows = rows});
  }

  void Normalize(Ops& ops, const Matrix& x, const float* weight, int width,
                 const Matrix& out) const {
    ops.RmsNorm({x, weight, width, epsilon_, high_precision_norm_, out});
  }

  const CompressedAttention spec_;
  float epsilon_ = 0;
  bool high_precision_norm_ = false;
  Linear down_proj_;  // to q, the key, and any indexer's weights
  Linear compress_;   // to the values and then the gates of each compressor
  Linear q_up_, o_down_;
  ColumnParallelLinear o_up_;
  Partition q_columns_;
  Shard grouped_;  // the columns of `context_` in this rank's output groups
  ColumnGather context_gather_, low_gather_;
  const float *q_norm_ = nullptr, *sinks_ = nullptr;
  Rotary rotary_;
  Key recent_;
  std::vector<Compressor> compressors_;
  ColumnId unpooled_column_;
  Indexer indexer_;
  Matrix down_, low_q_, q_, context_, low_out_, unpooled_;
  int32_t *first_positions_ = nullptr, *entry_rows_ = nullptr, *selected_ = nullptr;
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const CompressedAttention& spec) {
  return std::make_unique<CompressedAttentionLayer>(spec);
}

}  // namespace lockstep
