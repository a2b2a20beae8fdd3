// Who holds the blocks of one cache group. Each kind of group implements this. Plain host code.
#pragma once

#include <array>
#include <climits>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/cache/batch.h"
#include "runtime/cache/block_pool.h"
#include "runtime/cache/cache_spec.h"

namespace lockstep {

// A sequence's blocks in one group.
struct BlockTable {
  std::vector<int32_t> blocks;  // from position 0 on
  int first = 0;                // Those before it have been given back.
  int committed = 0;            // leading blocks that are full and have been offered for reuse
  std::optional<int> latest;    // of a recurrent group: the block whose snapshot the next replaces
  std::vector<int32_t> drafts;  // of a recurrent group: the state after each draft of this step
};

// A sequence as the cache knows it.
struct CachedSequence {
  // The owner keeps the memory, and appends once everything in it has been computed.
  std::span<const int32_t> tokens;
  // How many leading tokens may come from the cache: those whose logits nobody needs. Less than
  // all.
  int reusable = 0;
  // Only sequences with one scope share blocks. Below 2^63.
  PrefixId scope = 0;

  // The rest is the cache's, and is empty unless the sequence is running.
  std::vector<BlockTable> tables;  // by group
  std::vector<PrefixId> prefixes;  // of the tokens up to the end of each full block
  // Block boundaries at which other sequences are likely to begin: where its prompt ends, where it
  // ends without a chat template's last tokens, and where it leaves the prompts seen before.
  std::array<int, 3> branch_points{};

  bool has_blocks() const { return !tables.empty(); }
};

class CacheGroup {
 public:
  // Blocks of the full-attention group, found by a sequence's first tokens.
  using Hits = std::span<const BlockPool::Hit>;

  // `index` is its place among the groups.
  CacheGroup(int index, int64_t blocks, int block_size)
      : index_(index), block_size_(block_size), pool_(static_cast<int>(blocks)) {}
  virtual ~CacheGroup() = default;

  // The most of those blocks after which a sequence can go on.
  virtual int UsablePrefix(Hits hits) const = 0;
  // How many available blocks a sequence needs to reach `end` tokens, if it first takes `hits`. A
  // group whose pool is so large that no step can lack a block needs none.
  virtual int Demand(const CachedSequence& sequence, Hits hits, int end) const = 0;
  // Begins a sequence after a usable prefix.
  virtual void Begin(CachedSequence& sequence, Hits hits) = 0;
  // Gives it room for the tokens before `end`.
  virtual void Reserve(CachedSequence& sequence, int end) = 0;
  // Those tokens are in its blocks, or will be in the step that is being planned.
  virtual void Commit(CachedSequence& sequence, int end) = 0;
  // Their step has run. Gives back what no later token reads.
  virtual void Retire(CachedSequence& /*sequence*/, int /*end*/) {}
  virtual void Release(CachedSequence& sequence) = 0;

  // A bound on the drafts of all sequences together in the step that is being planned.
  virtual int StepDraftRoom() const { return INT_MAX; }
  // How many drafts could follow a sequence's `end` tokens in that step.
  virtual int DraftRoom(const CachedSequence& sequence, int end) const;
  virtual void ReserveDrafts(CachedSequence& sequence, int end, int count);
  // The step has run, and the next draft has become the last of `end` tokens.
  virtual void AcceptDraft(CachedSequence& /*sequence*/, int /*end*/) {}
  // Gives back the room of the other drafts.
  virtual void DropDrafts(CachedSequence& sequence, int end);

  // Appends the places of the tokens from `first` to `end`, and the blocks that they read.
  virtual void Describe(const CachedSequence& sequence, int first, int end,
                        Batch::Group& batch) const;

  BlockPool& pool() { return pool_; }
  const BlockPool& pool() const { return pool_; }

 protected:
  int BlocksFor(int tokens) const { return CeilDiv(tokens, block_size_); }
  void Extend(BlockTable& table, int tokens) {
    while (std::ssize(table.blocks) < BlocksFor(tokens)) table.blocks.push_back(pool_.Take());
  }

  // For the groups after the first, which publish a block under the PrefixId of the tokens up to
  // its end.
  void Keep(const CachedSequence& sequence, int block);
  std::optional<int32_t> FindKept(PrefixId prefix) const;

  const int index_;
  const int block_size_;
  BlockPool pool_;
};

}  // namespace lockstep
