#include "runtime/cache/kv_cache.h"

namespace lockstep {

absl::StatusOr<KvCache> KvCache::Make(Device& device, const CacheSpec& spec,
                                      const SchedulingLimits& limits) {
  KvCache cache;
  const auto lay_out = [&](Arena& arena) {
    cache.groups_.clear();
    for (const CacheGroupSpec& group : spec.groups) {
      std::vector<Column>& columns = cache.groups_.emplace_back();
      for (const CacheColumn& column : group.columns) {
        const int tokens_per_row = column.TokensPerRow(limits.block_size);
        const int rows = group.SpareRow(limits) / tokens_per_row + 1;
        columns.push_back(
            {arena.Rows(rows, column.width, column.dtype), column.ratio, tokens_per_row});
      }
    }
  };
  LS_ASSIGN_OR_RETURN(cache.memory_,
                      Arena::Make(device, "the KV cache (see --num-kv-blocks)", lay_out));
  return cache;
}

}  // namespace lockstep
