#include "runtime/engine/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <set>

namespace lockstep {
namespace {

struct Client : Sequence {
  explicit Client(std::vector<int32_t> prompt) : own(std::move(prompt)) { Update(); }

  void Append(int32_t token) {
    own.push_back(token);
    Update();
  }
  void Update() {
    tokens = own;
    reusable = static_cast<int>(own.size()) - 1;
  }

  std::vector<int32_t> own;
  int id = 0;
  int length = 0;  // at which it ends
};

// A sliding-window group for each lookback, after that of full attention.
CacheSpec WithWindows(const std::vector<int>& lookbacks) {
  CacheSpec cache;
  for (const int lookback : lookbacks) cache.Add(SlidingWindow{lookback}, {.width = 1});
  return cache;
}

// A cache in which each row holds the scope and all the tokens that its key depends on. A step
// reads what attention would, through the Batch. Tokens are mostly zeros, so that prefixes of every
// length are shared.
class World {
 public:
  static constexpr int kTraced = 3;  // tokens a step

  World(const CacheSpec& cache, const SchedulingLimits& limits, uint32_t seed)
      : cache_(cache), limits_(limits), scheduler_(cache, limits, kTraced), random_(seed) {
    for (const CacheGroupSpec& group : cache.groups) rows_.emplace_back(group.SpareRow(limits));
  }

  void Arrive() {
    const int length = 1 + Below(static_cast<int>(rows_[0].size()));
    std::vector<int32_t> prompt(1 + Below(length));
    for (int32_t& token : prompt) token = Token();
    const PrefixId scope = Below(4) / 3;
    for (int copies = 1 + Below(3); copies > 0; --copies, ++next_id_) {
      Client& client = *(clients_[next_id_] = std::make_unique<Client>(prompt));
      client.id = next_id_;
      client.length = length;
      client.scope = scope;
      if (Below(5) == 0) client.first_traced = Below(length);
      scheduler_.Add(client);
    }
  }

  void CancelOne() {
    if (clients_.empty()) return;
    Leave(*std::next(clients_.begin(), Below(static_cast<int>(clients_.size())))->second);
  }

  void Step() {
    if (Below(100) == 0) scheduler_.ForgetCache();
    const std::vector<Chunk> chunks =
        overlapped_.empty() ? scheduler_.Plan() : std::exchange(overlapped_, {});
    ASSERT_EQ(chunks.empty(), clients_.empty());
    if (clients_.empty()) return;
    EXPECT_EQ(chunks[0].sequence, clients_.begin()->second.get()) << "the oldest must advance";
    EXPECT_LE(std::ssize(chunks), limits_.max_sequences);
    ExpectFewTracedTokens(chunks);
    for (size_t i = 0; i + 1 < chunks.size(); ++i) {
      EXPECT_EQ(chunks[i].end(), std::ssize(chunks[i].sequence->tokens)) << "only the last is cut";
    }
    Batch batch = Write(chunks);
    Copy(batch);
    Read(chunks, batch);
    const auto samples = [](const Chunk& c) { return c.end() == std::ssize(c.sequence->tokens); };
    const bool overlaps = Below(2) == 0 && std::ssize(chunks) == scheduler_.running() &&
                          std::ranges::all_of(chunks, samples) && scheduler_.ReserveOverlapped();
    scheduler_.Finish();
    ExpectThePoolsCountTheHeldBlocks();
    for (const Chunk& chunk : chunks) {
      Client& client = *static_cast<Client*>(chunk.sequence);
      if (chunk.end() < std::ssize(client.tokens)) continue;
      if (chunk.end() == client.length) {
        Leave(client);
        continue;
      }
      client.Append(Token());
      if (!overlaps) continue;
      scheduler_.Advance(client);
      ++overlapped_chunks_;
      overlapped_.push_back({&client, chunk.end(), 1});
    }
  }

  int Below(int bound) { return static_cast<int>(random_() % bound); }
  const Scheduler& scheduler() const { return scheduler_; }
  int64_t copies() const { return copies_; }
  int64_t reused_with_several_windows() const { return reused_; }
  int64_t overlapped_chunks() const { return overlapped_chunks_; }

 private:
  int32_t Token() { return Below(8) / 7; }

  static std::vector<int32_t> Key(const Client& client, int position) {
    std::vector<int32_t> key(client.own.begin(), client.own.begin() + position + 1);
    key.push_back(static_cast<int32_t>(client.scope));
    return key;
  }

  int Lookback(size_t group) const {
    const auto* window = std::get_if<SlidingWindow>(&cache_.groups[group].kind);
    return window != nullptr ? window->lookback : INT_MAX;
  }

  Batch Write(const std::vector<Chunk>& chunks) {
    Batch batch;
    batch.groups.resize(rows_.size());
    for (const Chunk& chunk : chunks) {
      const Client& client = *static_cast<Client*>(chunk.sequence);
      EXPECT_GT(chunk.count, 0);
      EXPECT_LE(chunk.end(), std::ssize(client.tokens));
      scheduler_.cache().Describe(client, chunk.first, chunk.end(), batch);
      for (int row = batch.sequences.back().first_query; row < std::ssize(batch.positions); ++row) {
        for (size_t group = 0; group < rows_.size(); ++group) {
          rows_[group].at(batch.groups[group].slots.at(row)) = Key(client, batch.positions[row]);
        }
      }
    }
    for (const Batch::Group& group : batch.groups) {
      EXPECT_EQ(std::set(group.slots.begin(), group.slots.end()).size(), group.slots.size());
    }
    EXPECT_LE(std::ssize(batch.positions), limits_.max_tokens);
    return batch;
  }

  void Copy(Batch& batch) {
    scheduler_.cache().DescribeCopies(batch);
    const Batch::Group& full = batch.groups[0];
    for (size_t i = 0; i < full.copy_to.size(); ++i, ++copies_) {
      EXPECT_EQ(std::ranges::count(full.copy_to, full.copy_from[i]), 0);
      rows_[0].at(full.copy_to[i]) = rows_[0].at(full.copy_from[i]);
    }
  }

  void Read(const std::vector<Chunk>& chunks, const Batch& batch) {
    const int size = limits_.block_size;
    for (size_t i = 0; i < chunks.size(); ++i) {
      const Chunk& chunk = chunks[i];
      const Client& client = *static_cast<Client*>(chunk.sequence);
      for (size_t group = 0; group < rows_.size(); ++group) {
        const int32_t* table = &batch.groups[group].block_table.at(batch.sequences[i].first_block);
        for (int p = std::max(chunk.first - Lookback(group), 0); p < chunk.end(); ++p) {
          ASSERT_EQ(rows_[group].at(table[p / size] + p % size), Key(client, p)) << group;
        }
      }
      if (rows_.size() > 2 && chunk.first == client.reused()) reused_ += chunk.first;
    }
  }

  void Leave(Client& client) {
    // An overlapped step has started, and writes its rows whoever leaves.
    if (const auto chunk = std::ranges::find(overlapped_, &client, &Chunk::sequence);
        chunk != overlapped_.end()) {
      Write({*chunk});
      overlapped_.erase(chunk);
    }
    scheduler_.Remove(client);
    clients_.erase(client.id);
  }

  static void ExpectFewTracedTokens(const std::vector<Chunk>& chunks) {
    int beyond_one = 0;
    for (const Chunk& chunk : chunks) {
      const int first = std::max(chunk.first, chunk.sequence->first_traced);
      beyond_one += std::max(chunk.end() - 1 - first, 0);
    }
    EXPECT_LT(beyond_one, kTraced);
  }

  void ExpectThePoolsCountTheHeldBlocks() const {
    std::set<int32_t> held;
    for (const auto& [id, client] : clients_) {
      if (!client->has_blocks()) continue;
      held.insert(client->tables[0].blocks.begin(), client->tables[0].blocks.end());
    }
    EXPECT_EQ(std::ssize(held), scheduler_.cache().pool(0).held());
    for (int group = 1; group < std::ssize(rows_); ++group) {
      EXPECT_LE(scheduler_.cache().pool(group).held(),
                scheduler_.running() * (limits_.BlocksFor(Lookback(group)) + 1));
    }
  }

  const CacheSpec cache_;
  const SchedulingLimits limits_;
  Scheduler scheduler_;
  std::vector<std::vector<std::vector<int32_t>>> rows_;  // by group
  std::map<int, std::unique_ptr<Client>> clients_;
  std::vector<Chunk> overlapped_;  // the next step, if it has been planned already
  int next_id_ = 1;
  int64_t copies_ = 0, reused_ = 0, overlapped_chunks_ = 0;
  std::mt19937 random_;
};

TEST(Scheduler, EverySequenceSeesItsOwnKeysAndFinishesUnderRandomLoad) {
  int64_t preemptions = 0, evictions = 0, copies = 0, reused = 0, overlapped = 0;
  for (uint32_t seed = 0; seed < 900 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    std::vector<int> lookbacks(seed < 300 ? 0 : seed < 600 ? 1 : 3);
    for (int& lookback : lookbacks) lookback = up_to(9);
    World world(WithWindows(lookbacks), {up_to(8), up_to(24), up_to(5), up_to(12)}, seed);
    for (int turn = 0; turn < 200; ++turn) {
      if (world.Below(10) == 0) world.Arrive();
      if (world.Below(25) == 0) world.CancelOne();
      world.Step();
    }
    for (int turn = 0; turn < 10000 && !world.scheduler().idle(); ++turn) world.Step();
    EXPECT_TRUE(world.scheduler().idle());
    const CacheManager& cache = world.scheduler().cache();
    for (int group = 0; group < cache.num_groups(); ++group) EXPECT_EQ(cache.pool(group).held(), 0);
    preemptions += world.scheduler().preemptions();
    evictions += cache.pool(0).evictions();
    copies += world.copies();
    overlapped += world.overlapped_chunks();
    reused += world.reused_with_several_windows();
  }
  EXPECT_GT(std::min({preemptions, evictions, copies, reused, overlapped}), 100);
}

std::vector<int32_t> Counting(int first, int count) {
  std::vector<int32_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

TEST(Scheduler, ADecodeGoesOnBesideAChunkedPrefill) {
  Scheduler scheduler({}, {.max_sequences = 2, .max_tokens = 4, .block_size = 4, .blocks = 10});
  Client decoding({0}), long_prompt(Counting(1, 9));
  scheduler.Add(decoding);
  scheduler.Add(long_prompt);
  for (int step = 0; step < 3; ++step) {
    const std::vector<Chunk> chunks = scheduler.Plan();
    scheduler.Finish();
    ASSERT_EQ(chunks.size(), 2);
    EXPECT_EQ(std::pair(chunks[0].first, chunks[0].count), std::pair(step, 1));
    EXPECT_EQ(std::pair(chunks[1].first, chunks[1].count), std::pair(3 * step, 3));
    decoding.Append(0);
  }
}

TEST(Scheduler, AGroupPrefillsOnceInOneStepAndSharesItsFullBlocks) {
  for (const int length : {1, 7, 8, 9, 11}) {
    Scheduler scheduler({}, {.max_sequences = 5, .max_tokens = 99, .block_size = 4, .blocks = 99});
    std::deque<Client> group;
    for (int i = 0; i < 5; ++i) scheduler.Add(group.emplace_back(Counting(0, length)));
    std::vector<int> counts;
    for (const Chunk& chunk : scheduler.Plan()) counts.push_back(chunk.count);
    scheduler.Finish();
    EXPECT_EQ(counts, (std::vector{length, 1, 1, 1, 1}));
    EXPECT_EQ(scheduler.cache().pool(0).held(), (length - 1) / 4 + 5);
  }
}

// Runs a sequence until it has `length` tokens, and returns how many came from the cache.
int Reused(Scheduler& scheduler, std::vector<int32_t> prompt, int length = 0) {
  Client client(std::move(prompt));
  scheduler.Add(client);
  for (bool done = false; !done;) {
    const int end = scheduler.Plan().at(0).end();
    scheduler.Finish();
    if (end < std::ssize(client.tokens)) continue;
    done = end >= length;
    if (!done) client.Append(client.own.back() + 1);
  }
  scheduler.Remove(client);
  return client.reused();
}

constexpr SchedulingLimits kRoomy{
    .max_sequences = 8, .max_tokens = 16, .block_size = 4, .blocks = 9999};

TEST(Scheduler, BlocksBehindAWindowAreFreed) {
  Scheduler scheduler(WithWindows({7}), kRoomy);
  Reused(scheduler, Counting(0, 1001), 10000);
  EXPECT_EQ(scheduler.cache().pool(0).cached(), 2500);
  EXPECT_EQ(scheduler.cache().pool(1).cached(), 4);  // two at the prompt's end, and two at its own
  EXPECT_EQ(scheduler.cache().pool(1).evictions(), 0);
}

TEST(Scheduler, APrefixIsReusedWhereItsWindowWasKept) {
  Scheduler scheduler(WithWindows({7}), kRoomy);
  EXPECT_EQ(Reused(scheduler, Counting(0, 102), 203), 0);
  EXPECT_EQ(Reused(scheduler, Counting(0, 102)), 100) << "another sample of the prompt";
  EXPECT_EQ(Reused(scheduler, Counting(0, 250)), 200) << "the next turn";

  const auto after_a_system_prompt = [&](int32_t token) {
    std::vector<int32_t> prompt = Counting(0, 50);
    prompt.resize(90, token);
    return Reused(scheduler, prompt);
  };
  EXPECT_EQ(after_a_system_prompt(1), 0) << "the first to leave there finds no window";
  EXPECT_EQ(after_a_system_prompt(2), 48);
}

TEST(Scheduler, APrefixHitIsTheLongestThatEveryGroupAccepts) {
  const auto reused_beside = [](const std::vector<int>& lookbacks) {
    Scheduler scheduler(WithWindows(lookbacks), kRoomy);
    Reused(scheduler, Counting(0, 102), 113);  // Windows stay before tokens 100 and 112.
    return Reused(scheduler, Counting(0, 109));
  };
  EXPECT_EQ(reused_beside({}), 108);
  EXPECT_EQ(reused_beside({12}), 108) << "its two windows meet";
  EXPECT_EQ(reused_beside({4}), 100);
  EXPECT_EQ(reused_beside({12, 4}), 100);
}

TEST(Scheduler, EvictsWhatWasUsedLongestAgoAndAnEndBeforeItsBeginning) {
  Scheduler scheduler({}, {.max_sequences = 1, .max_tokens = 99, .block_size = 2, .blocks = 6});
  const auto reused = [&](std::vector<int32_t> prompt) {
    return Reused(scheduler, std::move(prompt));
  };
  EXPECT_EQ(reused(Counting(0, 5)), 0);
  EXPECT_EQ(reused(Counting(10, 5)), 0);
  EXPECT_EQ(reused(Counting(20, 4)), 0);  // It takes the last two blocks of the first.
  EXPECT_EQ(reused(Counting(0, 4)), 2);   // And this the last block of the second.
  EXPECT_EQ(reused(Counting(10, 5)), 4);
}

}  // namespace
}  // namespace lockstep
