#include "runtime/cache/sliding_window_group.h"

#include <algorithm>

namespace lockstep {

int SlidingWindowGroup::UsablePrefix(Hits hits) const {
  int end = static_cast<int>(hits.size());
  for (int block = end - 1; block >= std::max(end - behind_, 0); --block) {
    if (!FindKept(hits[block].prefix)) end = block;
  }
  return end;
}

void SlidingWindowGroup::Begin(CachedSequence& sequence, Hits hits) {
  BlockTable& table = sequence.tables[index_];
  table.committed = static_cast<int>(hits.size());
  table.first = std::max(table.committed - behind_, 0);
  table.blocks.assign(table.first, 0);
  for (const BlockPool::Hit& hit : hits.subspan(table.first)) {
    table.blocks.push_back(FindKept(hit.prefix).value_or(0));
    pool_.Hold(table.blocks.back());
  }
}

void SlidingWindowGroup::Reserve(CachedSequence& sequence, int end) {
  Extend(sequence.tables[index_], end);
}

void SlidingWindowGroup::Commit(CachedSequence& sequence, int end) {
  for (int& block = sequence.tables[index_].committed; block < end / block_size_; ++block) {
    const auto needs_it = [&](int point) { return block < point && block >= point - behind_; };
    if (std::ranges::any_of(sequence.branch_points, needs_it)) Keep(sequence, block);
  }
}

void SlidingWindowGroup::Retire(CachedSequence& sequence, int end) {
  for (BlockTable& table = sequence.tables[index_]; table.first < end / block_size_ - behind_;
       ++table.first) {
    pool_.Release(table.blocks[table.first]);
  }
}

void SlidingWindowGroup::Release(CachedSequence& sequence) {
  const BlockTable& table = sequence.tables[index_];
  for (int block = table.first; block < std::ssize(table.blocks); ++block) {
    if (block < table.committed) Keep(sequence, block);
    pool_.Release(table.blocks[block]);
  }
}

}  // namespace lockstep
