#include "runtime/cache/stand_in.h"

#include <variant>

namespace lockstep {

void AppendStandIn(const CacheSpec& cache, const SchedulingLimits& limits, Batch& batch) {
  const int token = batch.tokens();
  const auto first_block = static_cast<int32_t>(batch.groups[0].block_table.size());
  batch.token_ids.push_back(0);
  batch.positions.push_back(0);
  batch.first_blocks.push_back(first_block);
  batch.sequences.push_back({token, 1, 1, first_block});
  for (size_t i = 0; i < batch.groups.size(); ++i) {
    Batch::Group& group = batch.groups[i];
    if (std::holds_alternative<Recurrent>(cache.groups[i].kind)) {
      group.slots.push_back(kNoRow);
      group.recurrences.push_back({token, 1});
    } else {
      group.slots.push_back(cache.groups[i].SpareRow(limits));
      group.block_table.push_back(group.slots.back());
    }
  }
}

}  // namespace lockstep
