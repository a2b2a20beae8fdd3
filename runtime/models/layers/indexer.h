// The lightning indexer of sparse attention (DSA and CSA): its queries, and its choice of keys.
#pragma once

#include <algorithm>
#include <climits>
#include <string>

#include "runtime/models/layers/linear.h"
#include "runtime/models/layers/rotary.h"
#include "runtime/models/layers/sublayer.h"

namespace lockstep {

struct IndexerExtents {
  IndexerExtents(Builder& builder, const IndexerSpec& spec)
      : heads(builder.Width({spec.heads, "index_n_heads"})),
        key(builder.Width({spec.dim, "index_head_dim"}, &ShapeLimits::max_index_dim)) {}

  Extent heads, key;
  Extent q{heads.size * key.size, "index_n_heads * index_head_dim"};
};

// The elements of a batch's selection.
inline int64_t SelectionSize(const Capacity& capacity, int top_k) {
  return int64_t{capacity.tokens} * std::min(top_k, capacity.positions);
}

// The mixer declares it, and keeps its keys in the cache.
struct Indexer {
  Linear q_proj;
  Rotary rotary;
  Matrix q;  // scratch
  ColumnId keys;

  // `low_q` is the mixer's low-rank query.
  void Select(const Pass& pass, const Matrix& low_q, const Matrix& head_weights, int top_k,
              int32_t* selected) const {
    const Matrix queries = q_proj.Run(pass.ops, low_q, q);
    rotary.Run(pass.ops, queries, pass.batch.positions.data, queries);
    pass.ops.Select({.q = queries,
                     .weights = head_weights,
                     .keys = pass.Paged(keys),
                     .places = pass.batch.places(),
                     .top_k = top_k,
                     .selected = selected});
  }

  // Whether or not the batch needed Select. A position selects once it has over top_k keys.
  void Trace(const Pass& pass, const Matrix& head_weights, int top_k, int32_t* selected) const {
    const auto first = static_cast<int>(
        std::min<int64_t>((int64_t{top_k} + 1) * pass.cache[keys].ratio - 1, INT_MAX));
    pass.Trace("indexer.k", keys);
    pass.Trace("indexer.q", q, first);
    pass.Trace("indexer.weights", head_weights, first);
    pass.Trace("indexer.selection", selected, top_k, first);
  }
};

}  // namespace lockstep
