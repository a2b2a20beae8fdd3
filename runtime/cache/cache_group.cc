#include "runtime/cache/cache_group.h"

namespace lockstep {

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
