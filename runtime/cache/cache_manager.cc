#include "runtime/cache/cache_manager.h"

#include <utility>

#include "runtime/cache/recurrent_group.h"
#include "runtime/cache/sliding_window_group.h"

namespace lockstep {
namespace {

// A prompt's last tokens that the next turn may lack. Qwen3.5's template opens a reply with an
// empty think block of this many, and drops it from the history.
constexpr int kRewrittenTokens = 4;

std::unique_ptr<CacheGroup> MakeGroup(int /*index*/, FullAttention /*kind*/,
                                      const SchedulingLimits& limits) {
  return std::make_unique<FullAttentionGroup>(limits);
}

std::unique_ptr<CacheGroup> MakeGroup(int index, SlidingWindow kind,
                                      const SchedulingLimits& limits) {
  return std::make_unique<SlidingWindowGroup>(index, kind, limits);
}

std::unique_ptr<CacheGroup> MakeGroup(int index, Recurrent /*kind*/,
                                      const SchedulingLimits& limits) {
  return std::make_unique<RecurrentGroup>(index, limits);
}

// Part of a block can be copied only where a row is a token, and is all that is kept of it.
bool CanCopy(const CacheSpec& spec) {
  const auto compresses = [](const CacheColumn& column) { return column.ratio > 1; };
  return spec.groups.size() == 1 && std::ranges::none_of(spec.groups[0].columns, compresses);
}

void DescribePositions(int first, int end, Batch& batch) {
  const auto first_block = static_cast<int32_t>(batch.groups[0].block_table.size());
  batch.sequences.push_back(
      {static_cast<int32_t>(batch.positions.size()), end - first, end, first_block});
  batch.first_blocks.insert(batch.first_blocks.end(), end - first, first_block);
  for (int position = first; position < end; ++position) batch.positions.push_back(position);
}

}  // namespace

CacheManager::CacheManager(CacheSpec spec, const SchedulingLimits& limits)
    : spec_(std::move(spec)), block_size_(limits.block_size), can_copy_(CanCopy(spec_)) {
  const auto make = [&](auto kind) { return MakeGroup(num_groups(), kind, limits); };
  for (const CacheGroupSpec& group : spec_.groups) groups_.push_back(std::visit(make, group.kind));
}

// What one group accepts may lack another's window, so they are asked until all agree.
int CacheManager::UsablePrefix(CacheGroup::Hits hits) const {
  for (size_t asked = 0; asked != hits.size();) {
    asked = hits.size();
    for (const auto& group : groups_) hits = hits.first(group->UsablePrefix(hits));
  }
  return static_cast<int>(hits.size());
}

int CacheManager::CachedTokens(PrefixId scope, std::span<const int32_t> tokens) const {
  std::vector<BlockPool::Hit> hits;
  full().Find(scope, tokens, hits);
  return UsablePrefix(hits) * block_size_;
}

std::optional<int> CacheManager::Admit(CachedSequence& sequence) {
  full().Find(sequence.scope, sequence.tokens.first(sequence.reusable), hits_);
  const int usable = UsablePrefix(hits_);
  const auto hits = std::span(hits_).first(usable);
  const auto length = static_cast<int>(sequence.tokens.size());
  for (const auto& group : groups_) {
    if (group->Demand(sequence, hits, length) <= group->pool().available()) continue;
    // Between steps, every group but the first has room for one more sequence.
    refused_for_a_step_ = group != groups_[0];
    return std::nullopt;
  }
  recomputed_tokens_ += (std::ssize(hits_) - usable) * block_size_;
  sequence.tables.resize(groups_.size());
  sequence.branch_points = {(length - 1) / block_size_,
                            std::max(length - kRewrittenTokens, 0) / block_size_,
                            static_cast<int>(hits_.size())};
  for (const auto& group : groups_) group->Begin(sequence, hits);
  const int cached = usable * block_size_;
  Reserve(sequence, cached);  // First, so that holding a copy's source never keeps it waiting.
  return cached + CopyTail(sequence, cached);
}

int CacheManager::CopyTail(const CachedSequence& sequence, int first) {
  const int rows = sequence.reusable - first;
  if (!can_copy_ || rows == 0 || rows >= block_size_ || copied_rows_ + rows > kMaxCopiedRows) {
    return 0;
  }
  const std::optional<BlockPool::Hit> source = full().FindTail(sequence, sequence.reusable);
  if (!source) return 0;
  full().pool().Hold(source->block);
  copies_.push_back({source->block, sequence.tables[0].blocks[first / block_size_], rows});
  copied_rows_ += rows;
  return rows;
}

void CacheManager::Reserve(CachedSequence& sequence, int end) {
  for (const auto& group : groups_) group->Reserve(sequence, end);
}

void CacheManager::Commit(CachedSequence& sequence, int end, bool tail_too) {
  for (const auto& group : groups_) group->Commit(sequence, end);
  if (tail_too) full().CommitTail(sequence, end);
}

void CacheManager::Retire(CachedSequence& sequence, int end) {
  for (const auto& group : groups_) group->Retire(sequence, end);
}

void CacheManager::Release(CachedSequence& sequence, int end) {
  if (!sequence.has_blocks()) return;
  Commit(sequence, end, /*tail_too=*/true);
  for (const auto& group : groups_) group->Release(sequence);
  sequence.tables.clear();
  sequence.prefixes.clear();
}

int CacheManager::ReserveDrafts(CachedSequence& sequence, int end, int most) {
  for (const auto& group : groups_) most = std::min(most, group->DraftRoom(sequence, end));
  for (const auto& group : groups_) group->ReserveDrafts(sequence, end, most);
  return most;
}

int CacheManager::StepDraftRoom() const {
  int room = INT_MAX;
  for (const auto& group : groups_) room = std::min(room, group->StepDraftRoom());
  return room;
}

void CacheManager::AcceptDraft(CachedSequence& sequence, int end) {
  for (const auto& group : groups_) group->AcceptDraft(sequence, end);
  Commit(sequence, end, /*tail_too=*/false);
  Retire(sequence, end);
}

void CacheManager::DropDrafts(CachedSequence& sequence, int end) {
  for (const auto& group : groups_) group->DropDrafts(sequence, end);
}

void CacheManager::Describe(const CachedSequence& sequence, int first, int end,
                            Batch& batch) const {
  DescribePositions(first, end, batch);
  for (int i = 0; i < num_groups(); ++i) {
    groups_[i]->Describe(sequence, first, end, batch.groups[i]);
  }
}

void CacheManager::DescribeForMtp(const CachedSequence& sequence, int position,
                                  Batch& batch) const {
  DescribePositions(position, position + 1, batch);
  full().Describe(sequence, position, position + 1, batch.groups[0]);
}

void CacheManager::DescribeCopies(Batch& batch) const {
  for (const BlockCopy& copy : copies_) {
    for (int row = 0; row < copy.rows; ++row) {
      batch.groups[0].copy_from.push_back(copy.from * block_size_ + row);
      batch.groups[0].copy_to.push_back(copy.to * block_size_ + row);
    }
  }
}

bool CacheManager::FinishStep() {
  for (const BlockCopy& copy : copies_) full().pool().Release(copy.from);
  copies_.clear();
  const bool copied = std::exchange(copied_rows_, 0) > 0;
  return std::exchange(refused_for_a_step_, false) || copied;
}

void CacheManager::Forget() {
  for (const auto& group : groups_) group->pool().Forget();
}

CacheUsage CacheManager::usage() const {
  CacheUsage usage{pool(0).held(), pool(0).cached(), pool(0).evictions(), recomputed_tokens_};
  for (int i = 0; i < num_groups(); ++i) {
    usage.held_bytes += pool(i).held() * spec_.groups[i].BlockBytes(block_size_);
    const CacheGroupSpec::Kind& kind = spec_.groups[i].kind;
    if (std::holds_alternative<SlidingWindow>(kind)) usage.window_evictions += pool(i).evictions();
    if (std::holds_alternative<Recurrent>(kind)) usage.state_evictions += pool(i).evictions();
  }
  return usage;
}

}  // namespace lockstep
