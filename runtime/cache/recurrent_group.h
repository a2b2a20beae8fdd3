// Blocks that each hold one recurrent state: a running sequence's own, or a snapshot.
#pragma once

#include <algorithm>

#include "runtime/cache/cache_group.h"

namespace lockstep {

// A state cannot be rewound, so a cached prefix can be continued only where it has a snapshot. A
// sequence leaves one at each of its branch points, and one at its latest block boundary, which
// the next replaces. A snapshot is found by the PrefixId of its tokens.
//
// No snapshot is a copy. A sequence updates its state in place, and at a boundary that is to be
// kept it goes on in another block. If none can be spared it stays where it is, so a running
// sequence never waits for this group. Only a state at a boundary of known tokens is published, and
// so never one that an overlapped step has taken past a stop.
//
// Nor can it be rewound past a rejected draft. So the state after each draft goes to a block of its
// own, which becomes the sequence's if the draft is accepted.
//
// In a sequence's table, entry b takes the state after its last token so far in block b, or is
// kNoRow. The last entry is its own state.
class RecurrentGroup final : public CacheGroup {
 public:
  RecurrentGroup(int index, const SchedulingLimits& limits)
      : CacheGroup(index, Recurrent::Blocks(limits), limits.block_size),
        snapshots_(limits.cached_prefixes) {}

  int UsablePrefix(Hits hits) const override;
  int Demand(const CachedSequence& sequence, Hits hits, int end) const override;
  void Begin(CachedSequence& sequence, Hits hits) override;
  void Reserve(CachedSequence& sequence, int end) override;
  void Commit(CachedSequence& sequence, int end) override;
  void Retire(CachedSequence& sequence, int end) override;
  void Release(CachedSequence& sequence) override;
  int StepDraftRoom() const override { return std::max(pool_.available() - snapshots_, 0); }
  int DraftRoom(const CachedSequence&, int) const override { return StepDraftRoom(); }
  void ReserveDrafts(CachedSequence& sequence, int end, int count) override;
  void AcceptDraft(CachedSequence& sequence, int end) override;
  void DropDrafts(CachedSequence& sequence, int end) override;
  void Describe(const CachedSequence& sequence, int first, int end,
                Batch::Group& batch) const override;

 private:
  bool CanSpare() const { return pool_.available() > Recurrent::kAdmissionBlocks; }
  // Frees the snapshot at the end of that block, unless another sequence is starting from it.
  void Replace(const CachedSequence& sequence, int block);
  void ReleaseBefore(BlockTable& table, int end);

  const int snapshots_;  // Drafts leave so many blocks alone.
};

}  // namespace lockstep
