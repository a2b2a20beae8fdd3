// The plan of a batch's decodes, against what it has to cover.

#include "kernels/cuda/decode_plan.h"

#include <gtest/gtest.h>

#include <random>

#include "kernels/backend.h"
#include "kernels/cuda/kernels.h"

namespace lockstep::cuda {
namespace {

// Sequences that begin with some KV blocks of an earlier one.
struct RandomBatch {
  explicit RandomBatch(std::mt19937& random) : block_size(1 + static_cast<int>(random() % 70)) {
    int queries = 0, next_block = 0;
    for (int count = 1 + static_cast<int>(random() % 40); count > 0; --count) {
      AttentionSequence sequence{queries, random() % 8 == 0 ? 2 : 1, 2,
                                 static_cast<int32_t>(block_table.size())};
      if (!sequences.empty() && random() % 5 != 0) {
        const AttentionSequence& earlier = sequences[random() % sequences.size()];
        const int blocks = earlier.num_keys / block_size;
        const int common = random() % 2 == 0 ? blocks : static_cast<int>(random() % (blocks + 1));
        for (int block = 0; block < common; ++block) {
          block_table.push_back(int32_t{block_table[earlier.first_block + block]});
        }
        sequence.num_keys += common * block_size;
      }
      sequence.num_keys += static_cast<int>(random() % (random() % 3 == 0 ? 1500 : 40));
      while ((std::ssize(block_table) - sequence.first_block) * block_size < sequence.num_keys) {
        block_table.push_back(block_size * next_block++);
      }
      queries += sequences.emplace_back(sequence).num_queries;
    }
  }

  int RowOf(const DecodeMember& member, int key) const {
    return block_table[member.first_block + key / block_size] + key % block_size;
  }

  int block_size;
  std::vector<AttentionSequence> sequences;
  std::vector<int32_t> block_table;
};

TEST(DecodePlan, CoversEveryKeyOnceAndSharesOnlyWhatLiesInOnePlace) {
  std::mt19937 random(1);
  int shared = 0, walked = 0;
  for (int round = 0; round < 300 && !HasFailure(); ++round) {
    const RandomBatch batch(random);
    const int heads = 1 + static_cast<int>(random() % 20);
    const Workspace workspace{.bytes = size_t{520} * heads * (random() % 200),
                              .plan_bytes = 2500 + random() % 9000};
    const int dim = round % 3 == 0 ? kMaxHeadDim : kUsualHeadDim;
    const DecodePlan plan =
        PlanDecodes({batch.sequences, batch.block_table, batch.block_size, heads, 1, dim},
                    workspace, round % 4 == 0 ? 2 : 1);
    EXPECT_LE(plan.Bytes().size(), workspace.plan_bytes);

    std::map<int, int> keys;  // by token
    std::set<int> slots;
    for (const DecodeItem& item : plan.items) {
      EXPECT_LE(item.members * std::min(heads, kDecodeHeads), DecodeRows(dim));
      EXPECT_EQ(item.first_key % kKeySpan + item.shared_end % kKeyTile, 0);
      const auto members = std::span(plan.members).subspan(item.first_member, item.members);
      EXPECT_EQ(item.first.token, members[0].token);
      int tiles = (item.shared_end - item.first_key) / kKeyTile;
      for (const DecodeMember& member : members) {
        const int end = std::min(item.end_key, member.num_keys);
        ASSERT_LE(item.shared_end, end);
        tiles += CeilDiv(end - item.shared_end, kKeyTile);
        keys[member.token] += end - item.first_key;
        for (int key = item.first_key; key < item.shared_end; ++key) {
          ASSERT_EQ(batch.RowOf(member, key), batch.RowOf(members[0], key));
        }
        if (member.first_slot == kNoSlot) {
          EXPECT_EQ(end - item.first_key, member.num_keys);
          EXPECT_TRUE(member.num_keys <= kKeySpan || item.members == 1);
          walked += member.num_keys > kKeySpan;
        } else {
          const int slot = member.first_slot + item.first_key / kKeySpan;
          EXPECT_EQ(item.end_key, item.first_key + kKeySpan);
          EXPECT_LT(slot, SpanSlots(workspace, heads, dim));
          EXPECT_TRUE(slots.insert(slot).second);
        }
      }
      EXPECT_EQ(item.tiles, tiles);
      EXPECT_TRUE(item.members == 1 || tiles <= kMaxGroupTiles);
      shared += item.members > 1;
    }
    std::map<int, int> expected;
    for (const AttentionSequence& sequence : batch.sequences) {
      if (sequence.num_queries == 1) expected[sequence.first_query] = sequence.num_keys;
    }
    EXPECT_EQ(keys, expected);
  }
  EXPECT_GT(shared, 500);
  EXPECT_GT(walked, 100);
}

TEST(DecodePlan, FindsTheSamplesOfAPromptWhereverTheyStandInTheBatch) {
  // Three prompts of one span take turns, four samples each.
  std::vector<AttentionSequence> sequences;
  std::vector<int32_t> block_table;
  for (int i = 0; i < 12; ++i) {
    sequences.push_back({i, 1, kKeySpan + 1, 2 * i});
    block_table.insert(block_table.end(), {i % 3 * kKeySpan, (3 + i) * kKeySpan});
  }
  const DecodePlan plan = PlanDecodes({sequences, block_table, kKeySpan, 8, 1, 128},
                                      {.bytes = 1 << 20, .plan_bytes = 1 << 16}, 1);
  ASSERT_EQ(plan.items.size(), 3 + 12);
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(plan.items[i].members, 4);
    EXPECT_EQ(plan.items[i].shared_end, kKeySpan);
  }
}

TEST(DecodePlan, SplitsTheLongestDecodeWhenSlotsAreShort) {
  const std::vector<AttentionSequence> sequences = {{0, 1, 2 * kKeySpan, 0},
                                                    {1, 1, 9 * kKeySpan, 1}};
  const std::vector<int32_t> block_table = {0, 1 << 20};
  const DecodePlan plan = PlanDecodes({sequences, block_table, 1 << 20, 1, 1, 128},
                                      {.bytes = size_t{520} * 10, .plan_bytes = 1 << 16}, 132);
  EXPECT_EQ(plan.items.size(), 1 + 9);
}

struct Reads {
  int tiles = 0;
  int longest = 0;  // the most tiles of one item
};

// Of groups of eight samples on an H100, with Qwen3-30B-A3B's heads and KV blocks of a tile.
Reads ReadsOf(int groups, int shared_tiles, int tiles) {
  std::vector<AttentionSequence> sequences;
  std::vector<int32_t> block_table;
  for (int i = 0; i < 8 * groups; ++i) {
    sequences.push_back({i, 1, tiles * kKeyTile, i * tiles});
    for (int block = 0; block < tiles; ++block) {
      block_table.push_back(((block < shared_tiles ? i / 8 * 8 : i) * tiles + block) * kKeyTile);
    }
  }
  const DecodePlan plan = PlanDecodes({sequences, block_table, kKeyTile, 32, 4, 128},
                                      {.bytes = 1 << 27, .plan_bytes = 1 << 20}, 132);
  Reads reads;
  for (const DecodeItem& item : plan.items) {
    const int own_keys = std::min(item.end_key, tiles * kKeyTile) - item.shared_end;
    const int count = (item.shared_end - item.first_key + item.members * own_keys) / kKeyTile;
    reads = {reads.tiles + count, std::max(reads.longest, count)};
  }
  return reads;
}

TEST(DecodePlan, MakesABlockLongerOnlyForARealSaving) {
  // A short prompt is not worth sharing.
  EXPECT_EQ(ReadsOf(8, 1, 8).longest, 8);
  EXPECT_EQ(ReadsOf(32, 1, 8).longest, 8);
  // A few groups leave the GPU time to read their keys for each sample, and more groups for every
  // four. Many groups read the least.
  EXPECT_EQ(ReadsOf(4, 31, 33).tiles, 4 * 8 * 33);
  EXPECT_EQ(ReadsOf(8, 31, 33).tiles, 8 * (2 * 31 + 2 * 8));
  EXPECT_EQ(ReadsOf(32, 31, 33).tiles, 32 * (31 + 2 * 8));
}

}  // namespace
}  // namespace lockstep::cuda
