// Decides which tokens each step computes. Plain host code.
#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>
#include <list>
#include <vector>

#include "runtime/cache/cache_manager.h"

namespace lockstep {

// A traced token's values are read back and hashed, which for a large model is tens of megabytes.
// So that a step stays well within the ranks' timeout, it has this many, and one more a sequence.
inline constexpr int kTracedTokensPerStep = 128;

class Sequence : public CachedSequence {
 public:
  // The tokens that came from the cache when it last began to run.
  int reused() const { return reused_; }

  int first_traced = INT_MAX;  // The positions from here on count against kTracedTokensPerStep.

 private:
  friend class Scheduler;

  int reused_ = 0;
  int computed_ = 0;  // leading tokens whose keys are in its blocks, or will be after this step
  std::list<Sequence*>::iterator place_;  // in running_ if it has blocks, or else in waiting_
};

// Positions `first` to `first + count` of a sequence. A decode is a chunk of one.
struct Chunk {
  Sequence* sequence = nullptr;
  int first = 0;
  int count = 0;
  int drafts = 0;  // tokens that follow those in the step, and are not yet the sequence's

  int end() const { return first + count; }
};

// First come, first served, with chunked prefill. When blocks run out, the youngest sequence is
// preempted: it gives its own back and is recomputed later, from what is left of them in the prefix
// cache. The oldest never is, so every sequence that fits the cache finishes.
//
// The samples of a request are plain sequences. The prefix cache is what makes them prefill once:
// they share the full blocks of the prompt, copy the rest where the cache can, and compute only
// what is left.
class Scheduler {
 public:
  Scheduler(const CacheSpec& cache, const SchedulingLimits& limits,
            int traced_tokens = kTracedTokensPerStep)
      : limits_(limits), traced_tokens_(traced_tokens), cache_(cache, limits) {}

  // The sequence must stay at its address until it is removed, and never outgrow the cache.
  void Add(Sequence& sequence);
  void Remove(Sequence& sequence);

  // The next step, which has chunks unless there are no sequences. The caller must run it, with the
  // cache's copies, and then call Finish before anything else.
  const std::vector<Chunk>& Plan();
  void Finish();

  // A bound on the drafts of a step that has so many other tokens.
  int DraftRoom(int tokens) const {
    return std::min(limits_.max_tokens - tokens, cache_.StepDraftRoom());
  }
  // Adds up to `most` drafts to a chunk of that plan, which has its sequence's last token. They
  // take only the tokens and blocks that the plan has left, so they delay and preempt nothing.
  void AddDrafts(int chunk, int most);
  // After Finish: the sequence's last token equals its next draft, and so has been computed.
  void AcceptDraft(Sequence& sequence);
  // Before the next plan, for each sequence that had drafts and has not been removed.
  void DropDrafts(Sequence& sequence) { cache_.DropDrafts(sequence, sequence.computed_); }

  // For overlap scheduling, which plans a step before the last one's tokens are known. Requires
  // that every running sequence is about to get a token. If the next plan could only be to compute
  // those, this gives them room and returns true. It then stands for Plan, once each sequence that
  // has its token has been advanced and the others removed.
  bool ReserveOverlapped();
  void Advance(Sequence& sequence);

  // No sequence will begin from keys that have been cached so far.
  void ForgetCache() { cache_.Forget(); }
  // Nor will any go on from the keys that it has.
  void ForgetEverything();

  const std::vector<Chunk>& chunks() const { return chunks_; }  // of the last plan
  const CacheManager& cache() const { return cache_; }
  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  bool idle() const { return running_.empty() && waiting_.empty(); }
  int64_t preemptions() const { return preemptions_; }

 private:
  void AddChunk(Sequence& sequence);
  void Release(Sequence& sequence);
  void PreemptYoungest();

  const SchedulingLimits limits_;
  const int traced_tokens_;
  CacheManager cache_;
  // Each in order of arrival. Every running sequence is older than every waiting one.
  std::list<Sequence*> running_, waiting_;
  // The first waiting sequence does not fit, and is not looked up again until blocks are released.
  bool blocked_ = false;
  int64_t preemptions_ = 0;

  std::vector<Chunk> chunks_;
  int tokens_left_ = 0;
  int traced_left_ = 0;
};

}  // namespace lockstep
