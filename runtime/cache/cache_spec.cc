#include "runtime/cache/cache_spec.h"

#include <algorithm>
#include <span>

namespace lockstep {

int64_t CacheGroupSpec::Blocks(const SchedulingLimits& limits) const {
  return std::visit([&](const auto& one) { return one.Blocks(limits); }, kind);
}

int CacheGroupSpec::RowsPerBlock(const CacheColumn& column, int block_size) const {
  return std::holds_alternative<Recurrent>(kind) ? 1 : block_size / column.TokensPerRow(block_size);
}

int64_t CacheGroupSpec::BlockBytes(int block_size) const {
  int64_t bytes = 0;
  for (const CacheColumn& column : columns) {
    const int64_t rows = RowsPerBlock(column, block_size);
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

int64_t CacheSpec::StateBytes() const {
  const auto group =
      std::ranges::find(groups, CacheGroupSpec::Kind(Recurrent()), &CacheGroupSpec::kind);
  return group != groups.end() ? group->BlockBytes(1) : 0;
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
