#include "runtime/engine/scheduler.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/check.h"

namespace lockstep {

void Scheduler::Add(Sequence& sequence) {
  sequence.place_ = waiting_.insert(waiting_.end(), &sequence);
}

void Scheduler::Remove(Sequence& sequence) {
  (sequence.has_blocks() ? running_ : waiting_).erase(sequence.place_);
  Release(sequence);
}

const std::vector<Chunk>& Scheduler::Plan() {
  chunks_.clear();
  tokens_left_ = limits_.max_tokens;
  traced_left_ = traced_tokens_;

  // Only the youngest can be in the middle of a prefill, so decodes come before it.
  const int64_t earlier_preemptions = preemptions_;
  for (auto next = running_.begin(); next != running_.end() && tokens_left_ > 0; ++next) {
    Sequence& sequence = **next;
    while (!cache_.HasRoom(std::array{&sequence}, 0)) {
      const bool itself = running_.back() == &sequence;
      PreemptYoungest();
      ++preemptions_;
      if (!itself) continue;
      LS_CHECK(!chunks_.empty());  // Alone, it would have had the whole cache.
      return chunks_;
    }
    AddChunk(sequence);
    cache_.Commit(sequence, sequence.computed_, /*tail_too=*/chunks_.back().count > 1);
  }
  if (preemptions_ > earlier_preemptions) return chunks_;

  while (tokens_left_ > 0 && !waiting_.empty() && running() < limits_.max_sequences && !blocked_) {
    Sequence& sequence = *waiting_.front();
    const std::optional<int> cached = cache_.Admit(sequence);
    blocked_ = !cached;
    if (!cached) break;
    running_.splice(running_.end(), waiting_, waiting_.begin());
    sequence.reused_ = sequence.computed_ = *cached;
    AddChunk(sequence);
    // A block that is being copied into cannot be copied from until the next step.
    const bool copies = *cached % limits_.block_size != 0;
    if (!copies) cache_.Commit(sequence, sequence.computed_, /*tail_too=*/true);
  }
  return chunks_;
}

void Scheduler::Finish() {
  if (cache_.FinishStep()) blocked_ = false;
  for (Sequence* sequence : running_) cache_.Retire(*sequence, sequence->computed_);
}

void Scheduler::AddDrafts(int chunk, int most) {
  Chunk& grown = chunks_[chunk];
  grown.drafts = cache_.ReserveDrafts(*grown.sequence, grown.end(), std::min(most, tokens_left_));
  tokens_left_ -= grown.drafts;
}

void Scheduler::AcceptDraft(Sequence& sequence) {
  LS_CHECK(++sequence.computed_ == std::ssize(sequence.tokens));
  cache_.AcceptDraft(sequence, sequence.computed_);
}

bool Scheduler::ReserveOverlapped() {
  if (!waiting_.empty() && !blocked_ && running() < limits_.max_sequences) return false;
  if (!cache_.HasRoom(running_, 1)) return false;
  for (Sequence* sequence : running_) {
    cache_.Reserve(*sequence, static_cast<int>(sequence->tokens.size()) + 1);
  }
  return true;
}

void Scheduler::Advance(Sequence& sequence) {
  LS_CHECK(++sequence.computed_ == std::ssize(sequence.tokens));
  cache_.Commit(sequence, sequence.computed_, /*tail_too=*/false);
}

void Scheduler::ForgetEverything() {
  while (!running_.empty()) PreemptYoungest();
  ForgetCache();
}

void Scheduler::AddChunk(Sequence& sequence) {
  const int remaining = static_cast<int>(sequence.tokens.size()) - sequence.computed_;
  int count = std::min(tokens_left_, remaining);
  if (const int untraced = std::max(sequence.first_traced - sequence.computed_, 0);
      count > untraced) {
    count = std::min(count, untraced + std::max(traced_left_, 1));
    traced_left_ -= count - untraced;
  }
  chunks_.push_back({&sequence, sequence.computed_, count});
  sequence.computed_ += count;
  // Another sequence would be admitted into the blocks that the rest of a trace needs.
  tokens_left_ = count < remaining ? 0 : tokens_left_ - count;
  cache_.Reserve(sequence, sequence.computed_);
}

void Scheduler::Release(Sequence& sequence) {
  cache_.Release(sequence, std::exchange(sequence.computed_, 0));
  blocked_ = false;
}

void Scheduler::PreemptYoungest() {
  Sequence& youngest = *running_.back();
  Release(youngest);
  waiting_.splice(waiting_.begin(), running_, youngest.place_);
}

}  // namespace lockstep
