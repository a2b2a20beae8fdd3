#include "runtime/cache/cache_group.h"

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
