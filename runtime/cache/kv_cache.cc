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
        const int64_t in_blocks =
            group.Blocks(limits) * group.RowsPerBlock(column, limits.block_size);
        // The spare row follows, except where a stand-in stores nothing.
        const int rows =
            static_cast<int>(in_blocks) + (std::holds_alternative<Recurrent>(group.kind) ? 0 : 1);
        columns.push_back(
            {arena.Rows(rows, column.width, column.dtype), column.ratio, tokens_per_row});
      }
    }
  };
  const char* what = spec.StateBytes() > 0
                         ? "the KV cache and the recurrent states (see --num-kv-blocks, "
                           "--max-num-seqs and --num-state-snapshots)"
                         : "the KV cache (see --num-kv-blocks)";
  LS_ASSIGN_OR_RETURN(cache.memory_, Arena::Make(device, what, lay_out));
  return cache;
}

}  // namespace lockstep
