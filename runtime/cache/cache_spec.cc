#include "runtime/cache/cache_spec.h"

#include <algorithm>
#include <span>

namespace lockstep {

int64_t CacheGroupSpec::Blocks(const SchedulingLimits& limits) const {
  return std::visit([&](const auto& one) { return one.Blocks(limits); }, kind);
}

int64_t CacheGroupSpec::BlockBytes(int block_size) const {
  int64_t bytes = 0;
  for (const CacheColumn& column : columns) {
    const int64_t rows = block_size / column.TokensPerRow(block_size);
    bytes += rows * column.width * SizeOf(column.dtype);
  }
  return bytes;
}

ColumnId CacheSpec::Add(const CacheGroupSpec::Kind& kind, const CacheColumn& column) {
  auto group = std::ranges::find(groups, kind, &CacheGroupSpec::kind);
  if (group == groups.end()) group = groups.insert(group, {kind});
  group->columns.push_back(column);
  return {static_cast<int>(group - groups.begin()), static_cast<int>(group->columns.size()) - 1};
}

int64_t CacheSpec::BoundedBytes(const SchedulingLimits& limits) const {
  int64_t bytes = 0;
  for (const CacheGroupSpec& group : std::span(groups).subspan(1)) {
    bytes += group.Blocks(limits) * group.BlockBytes(limits.block_size);
  }
  return bytes;
}

int64_t CacheSpec::MostBoundedBlocks(const SchedulingLimits& limits) const {
  int64_t most = 0;
  for (const CacheGroupSpec& group : std::span(groups).subspan(1)) {
    most = std::max(most, group.Blocks(limits));
  }
  return most;
}

}  // namespace lockstep
