#include "runtime/engine/scheduler.h"

#include <algorithm>

#include "base/check.h"

namespace lockstep {

void Scheduler::Add(Sequence& sequence) {
  sequence.place_ = waiting_.insert(waiting_.end(), &sequence);
}

void Scheduler::Remove(Sequence& sequence) {
  (sequence.blocks_.empty() ? waiting_ : running_).erase(sequence.place_);
  Release(sequence);
}

const StepPlan& Scheduler::Plan() {
  plan_.chunks.clear();
  tokens_left_ = limits_.max_tokens;
  copied_rows_ = 0;

  // Only the youngest can be in the middle of a prefill, so every decode comes before it.
  const int64_t earlier_preemptions = preemptions_;
  for (auto next = running_.begin(); next != running_.end() && tokens_left_ > 0; ++next) {
    Sequence& sequence = **next;
    while (!Grow(sequence)) {
      const bool itself = running_.back() == &sequence;
      PreemptYoungest();
      ++preemptions_;
      if (!itself) continue;
      LS_CHECK(!plan_.chunks.empty());  // Alone, it would have had the whole pool.
      return plan_;
    }
    AddChunk(sequence);
    Publish(sequence, /*partial_block_too=*/plan_.chunks.back().count > 1);
  }
  if (preemptions_ > earlier_preemptions) return plan_;

  while (tokens_left_ > 0 && !waiting_.empty() && running() < limits_.max_sequences && !blocked_) {
    Sequence& sequence = *waiting_.front();
    blocked_ = !Admit(sequence);
    if (blocked_) break;
    running_.splice(running_.end(), waiting_, waiting_.begin());
    const bool copies = CopyTail(sequence);
    sequence.reused_ = sequence.computed_;
    AddChunk(sequence);
    // A block that is being copied into cannot be copied from until the next step.
    if (!copies) Publish(sequence, /*partial_block_too=*/true);
  }
  return plan_;
}

void Scheduler::Finish() {
  for (const BlockCopy& copy : plan_.copies) {
    pool_.Release(copy.from);
    blocked_ = false;
  }
  plan_.copies.clear();
  if (!windows_.exist()) return;
  for (Sequence* sequence : running_) {
    windows_.Slide(sequence->window_, sequence->computed_ / limits_.block_size);
  }
}

bool Scheduler::ReserveAhead() {
  if (!waiting_.empty() && !blocked_ && running() < limits_.max_sequences) return false;
  const auto is_full = [&](const Sequence* sequence) {
    return sequence->tokens.size() == sequence->blocks_.size() * limits_.block_size;
  };
  if (std::ranges::count_if(running_, is_full) > pool_.available()) return false;
  for (Sequence* sequence : running_) {
    if (is_full(sequence)) sequence->blocks_.push_back(pool_.Take());
    windows_.Extend(sequence->window_, static_cast<int>(sequence->blocks_.size()));
  }
  return true;
}

void Scheduler::Advance(Sequence& sequence) {
  LS_CHECK(++sequence.computed_ == std::ssize(sequence.tokens));
  Publish(sequence, /*partial_block_too=*/false);
}

void Scheduler::ForgetEverything() {
  while (!running_.empty()) PreemptYoungest();
  ForgetCache();
}

int Scheduler::FindPrefix(PrefixId scope, std::span<const int32_t> tokens,
                          std::vector<BlockPool::Hit>& hits) const {
  const size_t size = limits_.block_size;
  hits.clear();
  for (; tokens.size() >= size; tokens = tokens.subspan(size)) {
    const auto hit = pool_.Find(hits.empty() ? scope : hits.back().prefix, tokens.first(size));
    if (!hit) break;
    hits.push_back(*hit);
  }
  return windows_.Usable(hits);
}

int Scheduler::CachedTokens(PrefixId scope, std::span<const int32_t> tokens) const {
  std::vector<BlockPool::Hit> hits;
  return FindPrefix(scope, tokens, hits) * limits_.block_size;
}

bool Scheduler::Grow(Sequence& sequence) {
  const int wanted = BlocksFor(static_cast<int>(sequence.tokens.size()));
  if (wanted > std::ssize(sequence.blocks_) + pool_.available()) return false;
  while (std::ssize(sequence.blocks_) < wanted) sequence.blocks_.push_back(pool_.Take());
  return true;
}

bool Scheduler::Admit(Sequence& sequence) {
  const int usable = FindPrefix(sequence.scope, sequence.tokens.first(sequence.reusable), hits_);
  const auto hits = std::span(hits_).first(usable);
  const auto shared =
      std::ranges::count_if(hits, [&](const auto& hit) { return pool_.is_held(hit.block); });
  if (BlocksFor(static_cast<int>(sequence.tokens.size())) - shared > pool_.available())
    return false;

  for (const BlockPool::Hit& hit : hits) {
    pool_.Hold(hit.block);
    sequence.blocks_.push_back(hit.block);
  }
  // Others are likely to begin where its prompt ends, and where it leaves the prompts seen before.
  windows_.Begin(sequence.window_, hits,
                 {sequence.reusable / limits_.block_size, static_cast<int>(hits_.size())});
  sequence.published_ = usable;
  sequence.prefix_ = hits.empty() ? sequence.scope : hits.back().prefix;
  sequence.computed_ = usable * limits_.block_size;
  return Grow(sequence);
}

// It runs after the sequence has its own blocks, so holding the source never keeps it waiting.
bool Scheduler::CopyTail(Sequence& sequence) {
  if (windows_.exist()) return false;
  const int rows = sequence.reusable - sequence.computed_;
  if (rows == 0 || rows >= limits_.block_size || copied_rows_ + rows > kMaxCopiedRows) return false;
  const std::optional<BlockPool::Hit> source =
      pool_.Find(sequence.prefix_, sequence.tokens.subspan(sequence.computed_, rows));
  if (!source) return false;
  pool_.Hold(source->block);
  plan_.copies.push_back({source->block, sequence.blocks_[sequence.published_], rows});
  copied_rows_ += rows;
  sequence.computed_ += rows;
  return true;
}

void Scheduler::AddChunk(Sequence& sequence) {
  const int count = std::min<int>(tokens_left_, sequence.tokens.size() - sequence.computed_);
  plan_.chunks.push_back({&sequence, sequence.computed_, count});
  sequence.computed_ += count;
  tokens_left_ -= count;
  windows_.Extend(sequence.window_, BlocksFor(sequence.computed_));
}

void Scheduler::Publish(Sequence& sequence, bool partial_block_too) {
  const int size = limits_.block_size;
  const auto publish = [&](int count) {
    return pool_.Publish(sequence.blocks_[sequence.published_], sequence.prefix_,
                         sequence.tokens.subspan(sequence.published_ * size, count));
  };
  for (; sequence.published_ < sequence.computed_ / size; ++sequence.published_) {
    sequence.prefix_ = publish(size);
    windows_.Fill(sequence.window_, sequence.prefix_);
  }
  if (partial_block_too && sequence.computed_ % size > 0) publish(sequence.computed_ % size);
}

void Scheduler::Release(Sequence& sequence) {
  Publish(sequence, /*partial_block_too=*/true);
  windows_.End(sequence.window_);
  // The last block first, so that a prefix outlives what follows it.
  for (; !sequence.blocks_.empty(); sequence.blocks_.pop_back()) {
    pool_.Release(sequence.blocks_.back());
  }
  sequence.computed_ = sequence.published_ = 0;
  blocked_ = false;
}

void Scheduler::PreemptYoungest() {
  Sequence& youngest = *running_.back();
  Release(youngest);
  waiting_.splice(waiting_.begin(), running_, youngest.place_);
}

}  // namespace lockstep
