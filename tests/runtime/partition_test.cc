#include "runtime/parallel/partition.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "runtime/weights/rearrange.h"

namespace lockstep {
namespace {

TEST(Partition, EvenRunsCoverEverythingOnceAndAreCutAtMultiples) {
  for (int tp = 2; tp <= 9; ++tp) {
    for (int size = 1; size < 200; ++size) {
      const Partition partition = Partition::Even(size, {.tp = tp});
      int next = 0;
      for (int rank = 0; rank < tp; ++rank) {
        const Shard shard = partition.Of(rank)[0];
        ASSERT_EQ(shard.first, next);
        ASSERT_EQ(shard.first % Partition::kMultiple, 0);
        ASSERT_LT(shard.count, size / tp + 2 * Partition::kMultiple);
        next = shard.end();
      }
      ASSERT_EQ(next, size);
    }
  }
}

TEST(Partition, EveryRankHasSomeHeadsAndExactlyTheirKvHeads) {
  for (int kv_heads = 1; kv_heads <= 8; ++kv_heads) {
    for (int group = 1; group <= 7; ++group) {
      for (int tp = 2; tp <= kv_heads * group; ++tp) {
        const HeadPartition split(kv_heads * group, kv_heads, {.tp = tp});
        int next = 0;
        for (int rank = 0; rank < tp; ++rank) {
          const Shard heads = split.heads.Of(rank)[0], own = split.kv_heads.Of(rank)[0];
          ASSERT_EQ(heads.first, next);
          ASSERT_GT(heads.count, 0);
          ASSERT_EQ(heads.first / group, own.first);
          ASSERT_EQ((heads.end() - 1) / group, own.end() - 1);
          ASSERT_TRUE(own.count == 1 || heads.count == own.count * group);
          next = heads.end();
        }
        ASSERT_EQ(next, kv_heads * group);
      }
    }
  }
}

// The model deals each unit to its place in the whole, and then drops the places of other ranks.
TEST(Partition, MovesOfAnyPiecesOfASlotWithRunsFillExactlyARanksShare) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 500; ++trial) {
    const ParallelLayout layout{.tp = 2 + below(4)};
    const int rounds = 1 + below(6), rank = below(layout.tp);
    Slot slot;
    for (int runs = 1 + below(3); runs > 0; --runs) {
      const int length = 1 + below(5);
      slot.runs.push_back({length, slot.rows});
      const Partition next = Partition::Even(rounds * length, layout, 1 + below(3));
      slot.partition = slot.rows == 0 ? next : slot.partition + next;
      slot.rows += rounds * length;
    }
    std::vector<int> whole(slot.rows);
    for (int round = 0, unit = 0; round < rounds; ++round) {
      for (const Slot::Run& run : slot.runs) {
        for (int i = 0; i < run.length; ++i) whole[run.first + round * run.length + i] = unit++;
      }
    }
    std::map<int, int> expected, moved;
    for (const Shard& shard : slot.partition.Of(rank)) {
      for (int place = shard.first; place < shard.end(); ++place) {
        expected.emplace(static_cast<int>(expected.size()), whole[place]);
      }
    }

    const int cut = below(rounds + 1) * slot.round();
    for (const Shard piece : {Shard{0, cut}, Shard{cut, slot.rows - cut}}) {
      for (const Move& move : MovesOf(slot, rank, piece)) {
        for (int i = 0; i < move.count; ++i) {
          ASSERT_TRUE(moved.emplace(move.to + i, move.Source(i)).second);
        }
      }
    }
    ASSERT_EQ(moved, expected) << trial;
  }
}

}  // namespace
}  // namespace lockstep
