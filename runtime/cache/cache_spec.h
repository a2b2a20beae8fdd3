// What a model's layers keep of past tokens, and how much memory that takes.
//
// A layer declares columns, such as its keys and its values. Columns that are needed for the same
// tokens form a group, which has one pool of blocks and one block table a sequence.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <variant>
#include <vector>

#include "kernels/views.h"

namespace lockstep {

// Of one rank.
struct SchedulingLimits {
  int max_sequences = 0;
  int max_tokens = 0;  // in a step
  int block_size = 0;
  int blocks = 0;  // of the full-attention group
  // The windows or snapshots that other groups keep for the prefix cache, beside those in use.
  int cached_prefixes = 0;
  int max_drafts = 0;  // of one sequence in a step

  int BlocksFor(int tokens) const { return (tokens + block_size - 1) / block_size; }
  // Of a step in which every sequence decodes.
  int MostDecodeRows() const { return std::min(max_sequences * (1 + max_drafts), max_tokens); }
};

// Every token of a sequence.
struct FullAttention {
  bool operator==(const FullAttention&) const = default;
  static int64_t Blocks(const SchedulingLimits& limits) { return limits.blocks; }
};

// The last tokens of a sequence.
struct SlidingWindow {
  int lookback = 0;  // how many earlier tokens' rows a token may read

  bool operator==(const SlidingWindow&) const = default;
  // So many that no step can lack one: each sequence's window, and the step's own tokens.
  int64_t Blocks(const SchedulingLimits& limits) const {
    const int64_t behind = limits.BlocksFor(lookback);
    return limits.max_sequences * (behind + 2) + limits.max_tokens / limits.block_size + 1 +
           limits.cached_prefixes * behind;
  }
};

// One state that stands for all of a sequence's tokens. A block is one row.
struct Recurrent {
  // To begin, a sequence may need a snapshot to read and a block to write.
  static constexpr int kAdmissionBlocks = 2;

  bool operator==(const Recurrent&) const = default;
  static int64_t Blocks(const SchedulingLimits& limits) {
    return int64_t{limits.max_sequences} + limits.max_drafts + kAdmissionBlocks +
           limits.cached_prefixes;
  }
};

struct CacheColumn {
  int width = 0;
  DType dtype = DType::kBf16;
  int ratio = 1;  // tokens to an entry

  // Any block size will do. One that the ratio divides wastes no row.
  int TokensPerRow(int block_size) const { return std::gcd(ratio, block_size); }
};

struct CacheGroupSpec {
  using Kind = std::variant<FullAttention, SlidingWindow, Recurrent>;

  Kind kind;
  std::vector<CacheColumn> columns;

  int64_t Blocks(const SchedulingLimits& limits) const;
  int RowsPerBlock(const CacheColumn& column, int block_size) const;
  int64_t BlockBytes(int block_size) const;
  // A row that belongs to no block. The rows that only fill a CUDA graph may write to it.
  int32_t SpareRow(const SchedulingLimits& limits) const {
    return static_cast<int32_t>(Blocks(limits) * limits.block_size);
  }
};

struct ColumnId {
  int group = 0;
  int column = 0;
};

struct CacheSpec {
  // The first is always that of full attention, even with no columns, since its blocks are the
  // ones that the prefix cache finds by their tokens.
  std::vector<CacheGroupSpec> groups = {{FullAttention()}};

  ColumnId Add(const CacheGroupSpec::Kind& kind, const CacheColumn& column);

  // Of a sequence's recurrent state in all layers, or 0 if it has none.
  int64_t StateBytes() const;

  // Of all groups but the first. Their sizes do not depend on `limits.blocks`.
  int64_t BoundedBytes(const SchedulingLimits& limits) const;
  int64_t MostBoundedBlocks(const SchedulingLimits& limits) const;
};

}  // namespace lockstep
