// Decides which tokens each step computes, and which KV blocks they use. Plain host code.
#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "runtime/cache/block_pool.h"
#include "runtime/cache/sliding_window_group.h"

namespace lockstep {

class Sequence {
 public:
  // The owner keeps the memory, and appends once everything in it has been computed.
  std::span<const int32_t> tokens;
  // How many leading tokens may come from the cache: those whose logits nobody needs. Less than
  // all.
  int reusable = 0;
  // Only sequences with one scope share blocks. Below 2^63.
  PrefixId scope = 0;

  std::span<const int32_t> blocks() const { return blocks_; }
  // In the same places. Those behind the window are no longer its own.
  std::span<const int32_t> window_blocks() const { return window_.blocks; }
  // The tokens that came from the cache when it last began to run.
  int reused() const { return reused_; }

 private:
  friend class Scheduler;

  int reused_ = 0;
  int computed_ = 0;  // leading tokens whose keys are in the blocks, or will be after this step
  std::vector<int32_t> blocks_;
  int published_ = 0;    // leading full blocks that have been offered to the cache
  PrefixId prefix_ = 0;  // of their tokens
  WindowBlocks::Holding window_;
  std::list<Sequence*>::iterator place_;  // in running_ if it has blocks, or else in waiting_
};

// Positions `first` to `first + count` of a sequence. A decode is a chunk of one.
struct Chunk {
  Sequence* sequence = nullptr;
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
};

// The first rows of one block go to another.
struct BlockCopy {
  int32_t from = 0;
  int32_t to = 0;
  int rows = 0;
};

// In each layer the chunks' keys are written, then the copies are made, and then attention reads.
// So a chunk may use blocks that another fills in the same step. No copy reads what a copy writes.
struct StepPlan {
  std::vector<Chunk> chunks;
  std::vector<BlockCopy> copies;
};

// First come, first served. When blocks run out, the youngest sequence gives its own back and is
// recomputed later, from what is left of them in the cache. The oldest never does, so every
// sequence that fits the pool finishes.
//
// The samples of a group are plain sequences. The cache is what makes them prefill once: they share
// the full blocks of the prompt, copy the rest, and compute only its last token. With a window
// they compute the rest too, since a block's entries are not one a token.
class Scheduler {
 public:
  struct Limits {
    int max_sequences = 0;
    int max_tokens = 0;  // in a step
    int block_size = 0;
    int blocks = 0;
    int lookback = 0;        // as in ModelConfig; 0: there is no window pool
    int cached_windows = 0;  // that it holds for the prefix cache, however many sequences run

    int blocks_behind() const { return (lookback + block_size - 1) / block_size; }
    // So many that no step can lack one: each sequence's window, and the step's own tokens.
    int64_t window_blocks() const {
      if (lookback == 0) return 0;
      return int64_t{max_sequences} * (blocks_behind() + 2) + max_tokens / block_size + 1 +
             int64_t{cached_windows} * blocks_behind();
    }
  };

  static constexpr int kMaxCopiedRows = 1 << 16;  // in a step

  explicit Scheduler(const Limits& limits)
      : limits_(limits),
        pool_(limits.blocks),
        windows_(static_cast<int>(limits.window_blocks()), limits.blocks_behind()) {}

  // The sequence must stay at its address until it is removed, and never outgrow the pool.
  void Add(Sequence& sequence);
  void Remove(Sequence& sequence);

  // The next step, which has chunks unless there are no sequences. The caller must run it, and then
  // call Finish before anything else.
  const StepPlan& Plan();
  void Finish();

  // For planning a step before the last one's tokens are known. Requires that every running
  // sequence is about to get a token. If the next plan could only be to compute those, this gives
  // them room and returns true. It then stands for Plan, once each sequence that has its token has
  // been advanced and the others removed.
  bool ReserveAhead();
  void Advance(Sequence& sequence);

  // No sequence will begin from keys that have been published so far.
  void ForgetCache() {
    pool_.Forget();
    windows_.Forget();
  }
  // Nor will any go on from the keys that it has.
  void ForgetEverything();

  // How many of the tokens, in whole blocks, a sequence of that scope would find in the cache.
  int CachedTokens(PrefixId scope, std::span<const int32_t> tokens) const;

  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  bool idle() const { return running_.empty() && waiting_.empty(); }
  const BlockPool& pool() const { return pool_; }
  const BlockPool& window_pool() const { return windows_.pool(); }
  int64_t preemptions() const { return preemptions_; }

 private:
  // Each gives the sequence blocks for all its tokens, or changes nothing.
  bool Grow(Sequence& sequence);
  bool Admit(Sequence& sequence);
  // Plans a copy of the reusable tokens that follow the shared blocks, if one block has them all.
  bool CopyTail(Sequence& sequence);
  void AddChunk(Sequence& sequence);
  void Publish(Sequence& sequence, bool partial_block_too);
  void Release(Sequence& sequence);
  void PreemptYoungest();
  int BlocksFor(int tokens) const { return (tokens + limits_.block_size - 1) / limits_.block_size; }
  // Finds the cached blocks that the tokens begin with, and returns how many can be used.
  int FindPrefix(PrefixId scope, std::span<const int32_t> tokens,
                 std::vector<BlockPool::Hit>& hits) const;

  const Limits limits_;
  BlockPool pool_;
  WindowBlocks windows_;
  // Each in order of arrival. Every running sequence is older than every waiting one.
  std::list<Sequence*> running_, waiting_;
  // The first waiting sequence does not fit, and is not looked up again until blocks are released.
  bool blocked_ = false;
  int64_t preemptions_ = 0;

  StepPlan plan_;
  int tokens_left_ = 0;
  int copied_rows_ = 0;
  std::vector<BlockPool::Hit> hits_;
};

}  // namespace lockstep
