#include "runtime/cache/recurrent_group.h"

#include <algorithm>
#include <climits>
#include <utility>

namespace lockstep {
namespace {

bool EndsAtBranchPoint(const CachedSequence& sequence, int block) {
  return std::ranges::count(sequence.branch_points, block + 1) > 0;
}

// The first wave in which a sequence may read that row.
int32_t WaveAfter(const Batch::Group& batch, int32_t row) {
  const auto store = std::ranges::find(batch.slots, row);
  if (store == batch.slots.end()) return 0;
  const auto next = std::ranges::upper_bound(batch.recurrences, store - batch.slots.begin(), {},
                                             &RecurrentSequence::first_token);
  return std::prev(next)->wave + 1;
}

}  // namespace

int RecurrentGroup::UsablePrefix(Hits hits) const {
  while (!hits.empty() && !FindKept(hits.back().prefix)) hits = hits.first(hits.size() - 1);
  return static_cast<int>(hits.size());
}

int RecurrentGroup::Demand(const CachedSequence& sequence, Hits hits, int /*end*/) const {
  if (sequence.has_blocks()) {
    // Another that starts from its state holds it until their step has finished.
    return pool_.holders(sequence.tables[index_].blocks.back()) > 1 ? INT_MAX : 0;
  }
  const std::optional<int32_t> snapshot =
      hits.empty() ? std::nullopt : FindKept(hits.back().prefix);
  return snapshot && pool_.holders(*snapshot) == 0 ? 2 : 1;
}

void RecurrentGroup::Begin(CachedSequence& sequence, Hits hits) {
  BlockTable& table = sequence.tables[index_];
  table.committed = static_cast<int>(hits.size());
  table.blocks.assign(hits.size(), kNoRow);
  if (!hits.empty()) {
    table.blocks.back() = FindKept(hits.back().prefix).value_or(kNoRow);
    pool_.Hold(table.blocks.back());
  }
  table.blocks.push_back(pool_.Take());
}

void RecurrentGroup::Reserve(CachedSequence& sequence, int end) {
  std::vector<int32_t>& blocks = sequence.tables[index_].blocks;
  const int own = static_cast<int>(blocks.size()) - 1, last = BlocksFor(end) - 1;
  if (last <= own) return;
  const auto keeps = [&](int block) {
    return (block + 1 == last || EndsAtBranchPoint(sequence, block)) && CanSpare();
  };
  blocks.resize(last + 1, kNoRow);
  if (keeps(own)) {
    blocks[last] = pool_.Take();
  } else {
    pool_.Withdraw(blocks[own]);
    std::swap(blocks[own], blocks[last]);
  }
  for (int block = own + 1; block < last; ++block) {
    if (keeps(block)) blocks[block] = pool_.Take();
  }
}

void RecurrentGroup::Commit(CachedSequence& sequence, int end) {
  BlockTable& table = sequence.tables[index_];
  for (int& block = table.committed; block < end / block_size_; ++block) {
    if (table.blocks[block] == kNoRow) continue;
    Keep(sequence, block);
    if (const std::optional<int> older = std::exchange(table.latest, std::nullopt)) {
      Replace(sequence, *older);
    }
    if (!EndsAtBranchPoint(sequence, block)) table.latest = block;
  }
}

void RecurrentGroup::Replace(const CachedSequence& sequence, int block) {
  const BlockTable& table = sequence.tables[index_];
  const int32_t snapshot = table.blocks[block];
  if (FindKept(sequence.prefixes[block]) != snapshot) return;
  if (pool_.holders(snapshot) == (block >= table.first ? 1 : 0)) pool_.Withdraw(snapshot);
}

void RecurrentGroup::Retire(CachedSequence& sequence, int end) {
  ReleaseBefore(sequence.tables[index_], BlocksFor(end) - 1);
}

void RecurrentGroup::Release(CachedSequence& sequence) {
  BlockTable& table = sequence.tables[index_];
  DropDrafts(sequence, 0);
  ReleaseBefore(table, static_cast<int>(table.blocks.size()));
}

void RecurrentGroup::ReleaseBefore(BlockTable& table, int end) {
  for (; table.first < end; ++table.first) {
    if (table.blocks[table.first] != kNoRow) pool_.Release(table.blocks[table.first]);
  }
}

void RecurrentGroup::ReserveDrafts(CachedSequence& sequence, int /*end*/, int count) {
  std::generate_n(std::back_inserter(sequence.tables[index_].drafts), count,
                  [&] { return pool_.Take(); });
}

// At a block boundary the state before the draft stays, as a snapshot.
void RecurrentGroup::AcceptDraft(CachedSequence& sequence, int end) {
  BlockTable& table = sequence.tables[index_];
  if (std::ssize(table.blocks) == BlocksFor(end)) {
    pool_.Release(table.blocks.back());
    table.blocks.pop_back();
  }
  table.blocks.push_back(table.drafts.front());
  table.drafts.erase(table.drafts.begin());
}

void RecurrentGroup::DropDrafts(CachedSequence& sequence, int /*end*/) {
  std::vector<int32_t>& drafts = sequence.tables[index_].drafts;
  for (const int32_t block : drafts) pool_.Release(block);
  drafts.clear();
}

void RecurrentGroup::Describe(const CachedSequence& sequence, int first, int end,
                              Batch::Group& batch) const {
  const std::vector<int32_t>& blocks = sequence.tables[index_].blocks;
  RecurrentSequence described{static_cast<int32_t>(batch.slots.size()), end - first};
  if (first > 0) {
    const int32_t left = blocks[BlocksFor(first) - 1];
    described.start = left != kNoRow ? left : blocks.back();
    if (first % block_size_ == 0) described.wave = WaveAfter(batch, described.start);
  }
  batch.recurrences.push_back(described);
  const std::vector<int32_t>& drafts = sequence.tables[index_].drafts;
  const int known = end - static_cast<int>(drafts.size());  // The drafts are the last tokens.
  for (int done = first + 1; done <= known; ++done) {
    const bool stores = done == known || done % block_size_ == 0;
    batch.slots.push_back(stores ? blocks[BlocksFor(done) - 1] : kNoRow);
  }
  batch.slots.insert(batch.slots.end(), drafts.begin(), drafts.end());
}

}  // namespace lockstep
