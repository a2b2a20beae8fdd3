// Blocks that a sequence needs only for its last few tokens.
#pragma once

#include "runtime/cache/cache_group.h"

namespace lockstep {

// A block that the window has left is freed. A cached prefix can be continued only where the window
// before its end has been kept, and that is at a sequence's branch points, and
// where it stopped. Such a block is found by the PrefixId of the same tokens.
class SlidingWindowGroup final : public CacheGroup {
 public:
  SlidingWindowGroup(int index, SlidingWindow window, const SchedulingLimits& limits)
      : CacheGroup(index, window.Blocks(limits), limits.block_size),
        behind_(limits.BlocksFor(window.lookback)) {}

  int UsablePrefix(Hits hits) const override;
  int Demand(const CachedSequence&, Hits, int) const override { return 0; }
  void Begin(CachedSequence& sequence, Hits hits) override;
  void Reserve(CachedSequence& sequence, int end) override;
  void Commit(CachedSequence& sequence, int end) override;
  void Retire(CachedSequence& sequence, int end) override;
  void Release(CachedSequence& sequence) override;

 private:
  const int behind_;  // A token reads its own block and this many more.
};

}  // namespace lockstep
