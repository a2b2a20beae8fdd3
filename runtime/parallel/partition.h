// Which outputs of a tensor each rank of a tensor-parallel group has.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runtime/parallel/layout.h"

namespace lockstep {

// A rank keeps its shards side by side, in ascending order. It may have none, and several ranks may
// have the same. Copies are cheap.
class Partition {
 public:
  // Tensor cores take whole steps of 16, and a GPU's rows must be aligned.
  static constexpr int kMultiple = 16;

  // Every rank has all outputs, however many there are.
  Partition() = default;
  // One shard for each rank, as `shard_of` gives it.
  Partition(int size, const ParallelLayout& layout, const std::function<Shard(int)>& shard_of);
  // Runs that follow one another, are cut at multiples, and differ by one multiple at most.
  static Partition Even(int size, const ParallelLayout& layout, int multiple = kMultiple);
  // The same as by default, but it can be joined with one that splits.
  static Partition Replicated(int size, const ParallelLayout& layout) {
    return {size, layout, [&](int) { return Shard{0, size}; }};
  }

  bool splits() const { return shards_ != nullptr; }
  // How many of `size` outputs this rank has.
  int Own(int size) const;
  // Which they are, if they are one run.
  Shard OwnRun(int size) const { return splits() ? Of(tp_rank_)[0] : Shard{0, size}; }

  int size() const { return size_; }  // 0 unless it splits
  // It requires splits().
  std::span<const Shard> Of(int tp_rank) const { return (*shards_)[tp_rank]; }

  // Each output becomes `width` neighbouring ones.
  Partition operator*(int width) const;
  // The outputs of `next` follow these. Both split, or neither.
  Partition operator+(const Partition& next) const;
  // That many of it, one after another.
  Partition Repeated(int count) const;

  // Calls `take(kept, place)` for each run of `outputs` that a rank has. `place` is the run's among
  // that rank's own.
  void ForEachKept(int tp_rank, Shard outputs, const std::function<void(Shard, int)>& take) const;

 private:
  using Shards = std::vector<std::vector<Shard>>;  // by rank

  std::shared_ptr<const Shards> shards_;
  int size_ = 0;
  int tp_rank_ = 0;
};

// Attention's heads, where each KV head serves a run of query heads. A rank has whole KV heads with
// all their queries or, with fewer KV heads than ranks, a copy of one and some of its queries.
struct HeadPartition {
  // Requires no more ranks than heads.
  HeadPartition(int heads, int kv_heads, const ParallelLayout& layout);

  Partition heads, kv_heads;
};

}  // namespace lockstep
