// The blocks of all cache groups and the prefix cache over them, as the scheduler sees them.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/cache/full_attention_group.h"

namespace lockstep {

struct CacheUsage {
  // Of the full-attention group.
  int held_blocks = 0;
  int cached_blocks = 0;
  int64_t evictions = 0;
  int64_t recomputed_tokens = 0;  // that it had, but without a window or a snapshot at their end

  int64_t window_evictions = 0;
  int64_t state_evictions = 0;
  int64_t held_bytes = 0;  // in all groups
};

// A step is planned with Admit, Reserve and Commit, described in a Batch, run, and then finished.
// In each layer its tokens are written, then its copies are made, and then attention reads. So a
// sequence may use blocks that another fills in the same step. No copy reads what a copy writes.
class CacheManager {
 public:
  CacheManager(CacheSpec spec, const SchedulingLimits& limits);

  // How many of the tokens, in whole blocks, a sequence of that scope would find in the cache.
  int CachedTokens(PrefixId scope, std::span<const int32_t> tokens) const;

  // Begins a sequence from the longest cached prefix that every group accepts, and returns the
  // tokens that need not be computed. It changes nothing unless there is room for all the tokens.
  std::optional<int> Admit(CachedSequence& sequence);

  // Whether there is room for all the tokens of running sequences, and `more` for each.
  template <typename Sequences>
  bool HasRoom(const Sequences& sequences, int more) const {
    return std::ranges::all_of(groups_, [&](const auto& group) {
      int64_t demand = 0;
      for (const CachedSequence* sequence : sequences) {
        demand += group->Demand(*sequence, {}, static_cast<int>(sequence->tokens.size()) + more);
      }
      return demand <= group->pool().available();
    });
  }

  // As CacheGroup's. With `tail_too`, others may copy from a last block that is not full.
  void Reserve(CachedSequence& sequence, int end);
  void Commit(CachedSequence& sequence, int end, bool tail_too);
  void Retire(CachedSequence& sequence, int end);
  void Release(CachedSequence& sequence, int end);

  // Gives it room for up to `most` drafts after its `end` tokens, and returns how many. Nothing of
  // a draft is offered to other sequences until it has been accepted.
  int ReserveDrafts(CachedSequence& sequence, int end, int most);
  // As CacheGroup's.
  int StepDraftRoom() const;
  void AcceptDraft(CachedSequence& sequence, int end);
  void DropDrafts(CachedSequence& sequence, int end);

  // Appends the tokens from `first` to `end` to the batch, all but their ids. Any drafts that the
  // sequence has room for are the last of them.
  void Describe(const CachedSequence& sequence, int first, int end, Batch& batch) const;
  // The same for one token of an MTP head, which has full attention alone.
  void DescribeForMtp(const CachedSequence& sequence, int position, Batch& batch) const;
  // Adds the copies that Admit has planned.
  void DescribeCopies(Batch& batch) const;
  // Returns whether the step held blocks that a sequence which Admit refused may have lacked.
  bool FinishStep();

  // Nothing that has been committed will be found again.
  void Forget();

  int num_groups() const { return static_cast<int>(groups_.size()); }
  const BlockPool& pool(int group) const { return groups_[group]->pool(); }
  CacheUsage usage() const;

 private:
  // The first rows of one block of the full-attention group go to another.
  struct BlockCopy {
    int32_t from = 0;
    int32_t to = 0;
    int rows = 0;
  };

  FullAttentionGroup& full() const { return static_cast<FullAttentionGroup&>(*groups_[0]); }
  int UsablePrefix(CacheGroup::Hits hits) const;
  // Plans a copy of the reusable tokens after `first`, if one block has them all. Returns how many.
  int CopyTail(const CachedSequence& sequence, int first);

  const CacheSpec spec_;
  const int block_size_;
  const bool can_copy_;
  std::vector<std::unique_ptr<CacheGroup>> groups_;
  std::vector<BlockCopy> copies_;
  int copied_rows_ = 0;
  bool refused_for_a_step_ = false;
  int64_t recomputed_tokens_ = 0;
  std::vector<BlockPool::Hit> hits_;
};

}  // namespace lockstep
