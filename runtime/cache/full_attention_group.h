// Blocks that a sequence keeps for all its tokens. They are the prefix cache's index too.
#pragma once

#include "runtime/cache/cache_group.h"

namespace lockstep {

class FullAttentionGroup final : public CacheGroup {
 public:
  explicit FullAttentionGroup(const SchedulingLimits& limits)
      : CacheGroup(0, limits.blocks, limits.block_size) {}

  // Finds the full blocks that the tokens begin with.
  void Find(PrefixId scope, std::span<const int32_t> tokens,
            std::vector<BlockPool::Hit>& hits) const;
  // A block that follows the sequence's full ones, and begins with its tokens up to `end`.
  std::optional<BlockPool::Hit> FindTail(const CachedSequence& sequence, int end) const;
  // After Commit, offers the last block too, though it is not full.
  void CommitTail(const CachedSequence& sequence, int end);

  int UsablePrefix(Hits hits) const override;
  int Demand(const CachedSequence& sequence, Hits hits, int end) const override;
  void Begin(CachedSequence& sequence, Hits hits) override;
  void Reserve(CachedSequence& sequence, int end) override;
  void Commit(CachedSequence& sequence, int end) override;
  void Release(CachedSequence& sequence) override;
};

}  // namespace lockstep
