#include "runtime/cache/cache_group.h"

#include <algorithm>

namespace lockstep {
namespace {

// To another group's pool, the full-attention group's ids are a caller's. They all have the top
// bit.
PrefixId ScopeOf(PrefixId prefix) { return prefix & ~(PrefixId{1} << 63); }

}  // namespace

void CacheGroup::Keep(const CachedSequence& sequence, int block) {
  pool_.Publish(sequence.tables[index_].blocks[block], ScopeOf(sequence.prefixes[block]), {});
}

std::optional<int32_t> CacheGroup::FindKept(PrefixId prefix) const {
  const std::optional<BlockPool::Hit> hit = pool_.Find(ScopeOf(prefix), {});
  return hit ? std::optional(hit->block) : std::nullopt;
}

int CacheGroup::DraftRoom(const CachedSequence& sequence, int end) const {
  const auto blocks = static_cast<int>(sequence.tables[index_].blocks.size()) + pool_.available();
  return static_cast<int>(std::min<int64_t>(int64_t{blocks} * block_size_ - end, INT_MAX));
}

void CacheGroup::ReserveDrafts(CachedSequence& sequence, int end, int count) {
  Extend(sequence.tables[index_], end + count);
}

// A rejected draft's rows may stay in the last block, since nothing reads past a sequence's end.
void CacheGroup::DropDrafts(CachedSequence& sequence, int end) {
  std::vector<int32_t>& blocks = sequence.tables[index_].blocks;
  for (; std::ssize(blocks) > BlocksFor(end); blocks.pop_back()) pool_.Release(blocks.back());
}

void CacheGroup::Describe(const CachedSequence& sequence, int first, int end,
                          Batch::Group& batch) const {
  const std::span<const int32_t> blocks = sequence.tables[index_].blocks;
  const size_t start = batch.block_table.size();
  batch.block_table.insert(batch.block_table.end(), blocks.begin(),
                           blocks.begin() + BlocksFor(end));
  for (int32_t& block : std::span(batch.block_table).subspan(start)) block *= block_size_;
  for (int position = first; position < end; ++position) {
    batch.slots.push_back(blocks[position / block_size_] * block_size_ + position % block_size_);
  }
}

}  // namespace lockstep
