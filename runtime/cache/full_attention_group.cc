#include "runtime/cache/full_attention_group.h"

#include <algorithm>

namespace lockstep {
namespace {

PrefixId LastPrefix(const CachedSequence& sequence) {
  return sequence.prefixes.empty() ? sequence.scope : sequence.prefixes.back();
}

}  // namespace

void FullAttentionGroup::Find(PrefixId scope, std::span<const int32_t> tokens,
                              std::vector<BlockPool::Hit>& hits) const {
  hits.clear();
  for (; std::ssize(tokens) >= block_size_; tokens = tokens.subspan(block_size_)) {
    const auto hit =
        pool_.Find(hits.empty() ? scope : hits.back().prefix, tokens.first(block_size_));
    if (!hit) break;
    hits.push_back(*hit);
  }
}

std::optional<BlockPool::Hit> FullAttentionGroup::FindTail(const CachedSequence& sequence,
                                                           int end) const {
  return pool_.Find(LastPrefix(sequence), sequence.tokens.first(end).last(end % block_size_));
}

void FullAttentionGroup::CommitTail(const CachedSequence& sequence, int end) {
  if (end % block_size_ == 0) return;
  pool_.Publish(sequence.tables[index_].blocks[end / block_size_], LastPrefix(sequence),
                sequence.tokens.first(end).last(end % block_size_));
}

int FullAttentionGroup::UsablePrefix(Hits hits) const { return static_cast<int>(hits.size()); }

int FullAttentionGroup::Demand(const CachedSequence& sequence, Hits hits, int end) const {
  const auto own = sequence.has_blocks() ? std::ssize(sequence.tables[index_].blocks) : 0;
  const auto shared =
      std::ranges::count_if(hits, [&](const auto& hit) { return pool_.holders(hit.block) > 0; });
  return static_cast<int>(std::max<int64_t>(BlocksFor(end) - own - shared, 0));
}

void FullAttentionGroup::Begin(CachedSequence& sequence, Hits hits) {
  BlockTable& table = sequence.tables[index_];
  for (const BlockPool::Hit& hit : hits) {
    pool_.Hold(hit.block);
    table.blocks.push_back(hit.block);
    sequence.prefixes.push_back(hit.prefix);
  }
  table.committed = static_cast<int>(hits.size());
}

// It takes the blocks for a whole prompt at once, so that a chunked prefill cannot run out.
void FullAttentionGroup::Reserve(CachedSequence& sequence, int end) {
  Extend(sequence.tables[index_], std::max(end, static_cast<int>(sequence.tokens.size())));
}

void FullAttentionGroup::Commit(CachedSequence& sequence, int end) {
  for (BlockTable& table = sequence.tables[index_]; table.committed < end / block_size_;
       ++table.committed) {
    sequence.prefixes.push_back(
        pool_.Publish(table.blocks[table.committed], LastPrefix(sequence),
                      sequence.tokens.subspan(table.committed * block_size_, block_size_)));
  }
}

// The last block first, so that a prefix outlives what follows it.
void FullAttentionGroup::Release(CachedSequence& sequence) {
  const std::vector<int32_t>& blocks = sequence.tables[index_].blocks;
  std::for_each(blocks.rbegin(), blocks.rend(), [&](int32_t block) { pool_.Release(block); });
}

}  // namespace lockstep
