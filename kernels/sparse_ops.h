// The ops of attention in which all heads share one key, and each query has its own set of keys:
// MLA, DSA, sliding-window attention and compressed attention (CSA, HCA). The rules of ops.h hold.
#pragma once

#include <cstdint>

#include "kernels/views.h"

namespace lockstep {

// Where the rows of a batch stand in their sequences.
struct Places {
  const int32_t* positions = nullptr;     // [tokens]
  const int32_t* first_blocks = nullptr;  // [tokens]: an index into PagedRows::block_table
  int block_size = 0;
  int max_length = 0;  // exceeds every position; it sizes the work and never changes a result
};

// A cache with one entry for every `ratio` tokens. An entry lives in the KV block of its last
// token, so a KV block holds nothing that depends on what follows it. Rows that no query sees may
// hold anything, and so may their entries of `block_table`.
struct PagedRows {
  Matrix rows;  // absent if it has no columns
  const int32_t* block_table = nullptr;
  int ratio = 1;
  // Divides `ratio`, and the KV block size too unless each sequence has one KV block.
  int tokens_per_row = 1;

  // The entries that are complete at a position.
  LS_HOST_DEVICE int Visible(int position) const { return (position + 1) / ratio; }

  // The row of an entry of the sequence that `token` belongs to.
  LS_HOST_DEVICE int RowOf(const Places& places, int token, int entry) const {
    const int last = entry * ratio + ratio - 1;
    const int block_row = block_table[places.first_blocks[token] + last / places.block_size];
    return (block_row + last % places.block_size) / tokens_per_row;
  }
};

// Chooses the entries of `keys` that each query attends to: the `top_k` visible ones with the
// greatest sum over the heads of weight * relu(q . key). Ties go to the lower entry, and relu
// makes 0 of a NaN.
struct SelectArgs {
  static constexpr int kMaxHeads = 256;  // A query's must fit a GPU's shared memory.

  Matrix q;        // [tokens, heads * keys.rows.cols], of the keys' type
  Matrix weights;  // [tokens, heads], of that type too
  PagedRows keys;
  Places places;
  int top_k = 0;
  // Out: [tokens, top_k], ascending. Where fewer entries are visible, kNoRow follows them.
  int32_t* selected = nullptr;
};

// A query's keys are its entries of `distant`, ascending, and then its last `window` positions of
// `recent`. It has one or more. A key's first `value_dim` columns are its value. All types are
// equal.
struct SparseAttentionArgs {
  Matrix q;  // [tokens, heads * key_dim]
  int key_dim = 0;
  int value_dim = 0;
  float scale = 0;  // positive
  Places places;
  PagedRows distant;
  const int32_t* selected = nullptr;  // as Select wrote it; null takes every visible entry
  int top_k = 0;
  PagedRows recent;              // its ratio is 1
  int window = 0;                // 0 if `recent` is absent
  const float* sinks = nullptr;  // [heads], or null: a scaled score that has no value
  Matrix out;                    // [tokens, heads * value_dim]

  LS_HOST_DEVICE int heads() const { return q.cols / key_dim; }

  LS_HOST_DEVICE int DistantKeys(int position) const {
    const int visible = distant.rows.cols > 0 ? distant.Visible(position) : 0;
    return selected != nullptr && top_k < visible ? top_k : visible;
  }
  // It never falls as the position rises.
  LS_HOST_DEVICE int Keys(int position) const {
    return DistantKeys(position) + (position < window ? position + 1 : window);
  }

  // Key `i` of a query, for i < Keys(its position).
  LS_HOST_DEVICE const void* Key(int token, int i) const {
    const int position = places.positions[token];
    if (i >= DistantKeys(position)) {
      return recent.rows.Address(recent.RowOf(places, token, position + 1 + i - Keys(position)));
    }
    const int entry = selected != nullptr ? selected[int64_t{token} * top_k + i] : i;
    return distant.rows.Address(distant.RowOf(places, token, entry));
  }
};

// Compresses each run of `entries.ratio` tokens, at its last token, channel by channel:
// out = B(sum of B(value * B(softmax over the run of (gate + bias)))). Other tokens get zeros.
//
// If the values are twice as wide as `out`, runs overlap: the softmax takes in the first half of
// the channels of the run before, where there is one, and the second half of its own.
struct PoolArgs {
  PagedRows values;             // its ratio is 1, and it has the type of `out`
  Matrix gates;                 // laid out as the values
  const float* bias = nullptr;  // [entries.ratio, gates.cols], by place in the run
  Places places;
  PagedRows entries;  // where the results will go; its `rows` are not touched
  Matrix out;
  int32_t* first_positions = nullptr;  // out: [tokens], of each run, or 0
  int32_t* entry_rows = nullptr;       // out: [tokens], or kNoRow
};

}  // namespace lockstep
