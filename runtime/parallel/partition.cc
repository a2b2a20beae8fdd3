#include "runtime/parallel/partition.h"

#include <algorithm>

#include "base/check.h"

namespace lockstep {

Partition::Partition(int size, const ParallelLayout& layout,
                     const std::function<Shard(int)>& shard_of) {
  if (layout.tp == 1) return;
  Shards shards;
  for (int rank = 0; rank < layout.tp; ++rank) shards.push_back({shard_of(rank)});
  shards_ = std::make_shared<Shards>(std::move(shards));
  size_ = size;
  tp_rank_ = layout.tp_rank();
}

Partition Partition::Even(int size, const ParallelLayout& layout, int multiple) {
  return {size, layout, [&](int rank) {
            const Shard units = EvenShard((size + multiple - 1) / multiple, rank, layout.tp);
            const int first = units.first * multiple;
            return Shard{first, std::min(units.count * multiple, size - first)};
          }};
}

int Partition::Own(int size) const {
  if (!splits()) return size;
  LS_CHECK(size == size_);
  int count = 0;
  for (const Shard& shard : Of(tp_rank_)) count += shard.count;
  return count;
}

Partition Partition::operator*(int width) const {
  if (!splits()) return {};
  Shards shards = *shards_;
  for (std::vector<Shard>& of_rank : shards) {
    for (Shard& shard : of_rank) shard = {shard.first * width, shard.count * width};
  }
  Partition wider = *this;
  wider.shards_ = std::make_shared<Shards>(std::move(shards));
  wider.size_ *= width;
  return wider;
}

Partition Partition::operator+(const Partition& next) const {
  LS_CHECK(splits() == next.splits());
  if (!splits()) return {};
  Shards shards = *shards_;
  for (int rank = 0; rank < std::ssize(shards); ++rank) {
    for (const Shard& shard : next.Of(rank)) {
      shards[rank].push_back({size_ + shard.first, shard.count});
    }
  }
  Partition both = *this;
  both.shards_ = std::make_shared<Shards>(std::move(shards));
  both.size_ += next.size_;
  return both;
}

Partition Partition::Repeated(int count) const {
  if (count == 1) return *this;
  const Partition half = Repeated(count / 2);
  return count % 2 == 0 ? half + half : half + half + *this;
}

void Partition::ForEachKept(int tp_rank, Shard outputs,
                            const std::function<void(Shard, int)>& take) const {
  if (!splits()) return take(outputs, outputs.first);
  int place = 0;
  for (const Shard& shard : Of(tp_rank)) {
    const int first = std::max(shard.first, outputs.first);
    const int end = std::min(shard.end(), outputs.end());
    if (first < end) take({first, end - first}, place + first - shard.first);
    place += shard.count;
  }
}

HeadPartition::HeadPartition(int num_heads, int num_kv_heads, const ParallelLayout& layout) {
  LS_CHECK(layout.tp <= num_heads);
  const int group = num_heads / num_kv_heads;
  if (layout.tp <= num_kv_heads) {
    kv_heads = Partition::Even(num_kv_heads, layout, 1);
    heads = kv_heads * group;
    return;
  }
  // The ranks are dealt to the KV heads as experts are to ranks.
  const auto kv_head_of = [&](int rank) { return ((rank + 1) * num_kv_heads - 1) / layout.tp; };
  kv_heads = {num_kv_heads, layout, [&](int rank) { return Shard{kv_head_of(rank), 1}; }};
  heads = {num_heads, layout, [&](int rank) {
             const Shard sharers = EvenShard(layout.tp, kv_head_of(rank), num_kv_heads);
             const Shard own = EvenShard(group, rank - sharers.first, sharers.count);
             return Shard{kv_head_of(rank) * group + own.first, own.count};
           }};
}

}  // namespace lockstep
