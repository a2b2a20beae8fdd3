// The memory of the KV cache, on the device. The CacheManager decides whose each block is.
#pragma once

#include <vector>

#include "kernels/arena.h"
#include "runtime/cache/cache_spec.h"

namespace lockstep {

class KvCache {
 public:
  struct Column {
    Matrix rows;
    int ratio = 1;  // These two are as in PagedRows.
    int tokens_per_row = 1;
  };

  static absl::StatusOr<KvCache> Make(Device& device, const CacheSpec& spec,
                                      const SchedulingLimits& limits);

  const Column& operator[](ColumnId id) const { return groups_[id.group][id.column]; }
  bool allocated() const { return !groups_.empty(); }
  size_t bytes() const { return memory_.size(); }

 private:
  std::vector<std::vector<Column>> groups_;
  Arena memory_;
};

}  // namespace lockstep
