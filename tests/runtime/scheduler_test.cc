#include "runtime/engine/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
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

// A pool in which each row holds the scope and all the tokens that its key depends on. A step reads
// what attention would. Tokens are mostly zeros, so that prefixes of every length are shared.
class World {
 public:
  World(const Scheduler::Limits& limits, uint32_t seed)
      : limits_(limits),
        scheduler_(limits),
        rows_(limits.blocks * limits.block_size),
        window_rows_(limits.window_blocks() * limits.block_size),
        random_(seed) {}

  void Arrive() {
    const int length = 1 + Below(static_cast<int>(rows_.size()));
    std::vector<int32_t> prompt(1 + Below(length));
    for (int32_t& token : prompt) token = Token();
    const PrefixId scope = Below(4) / 3;
    for (int copies = 1 + Below(3); copies > 0; --copies, ++next_id_) {
      Client& client = *(clients_[next_id_] = std::make_unique<Client>(prompt));
      client.id = next_id_;
      client.length = length;
      client.scope = scope;
      scheduler_.Add(client);
    }
  }

  void CancelOne() {
    if (clients_.empty()) return;
    Leave(*std::next(clients_.begin(), Below(static_cast<int>(clients_.size())))->second);
  }

  void Step() {
    if (Below(100) == 0) scheduler_.ForgetCache();
    const StepPlan plan = ahead_.empty() ? scheduler_.Plan() : StepPlan{std::exchange(ahead_, {})};
    ASSERT_EQ(plan.chunks.empty(), clients_.empty());
    if (clients_.empty()) return;
    EXPECT_EQ(plan.chunks[0].sequence, clients_.begin()->second.get()) << "the oldest must advance";
    EXPECT_LE(std::ssize(plan.chunks), limits_.max_sequences);
    Write(plan);
    Copy(plan);
    ReadWindows(plan);
    const auto draws = [](const Chunk& c) { return c.end() == std::ssize(c.sequence->tokens); };
    const bool ahead = Below(2) == 0 && std::ssize(plan.chunks) == scheduler_.running() &&
                       std::ranges::all_of(plan.chunks, draws) && scheduler_.ReserveAhead();
    scheduler_.Finish();
    ExpectThePoolCountsTheHeldBlocks();

    for (const Chunk& chunk : plan.chunks) {
      Client& client = *static_cast<Client*>(chunk.sequence);
      for (int p = 0; p < chunk.end(); ++p) ASSERT_EQ(Row(client, p), Key(client, p));
      if (chunk.end() < std::ssize(client.tokens)) continue;
      if (chunk.end() == client.length) {
        Leave(client);
        continue;
      }
      client.Append(Token());
      if (!ahead) continue;
      scheduler_.Advance(client);
      ++planned_ahead_;
      ahead_.push_back({&client, chunk.end(), 1});
    }
  }

  int Below(int bound) { return static_cast<int>(random_() % bound); }
  const Scheduler& scheduler() const { return scheduler_; }
  int64_t copies() const { return copies_; }
  int64_t reused_with_windows() const { return reused_; }
  int64_t planned_ahead() const { return planned_ahead_; }

 private:
  int32_t Token() { return Below(8) / 7; }

  static std::vector<int32_t> Key(const Client& client, int position) {
    std::vector<int32_t> key(client.own.begin(), client.own.begin() + position + 1);
    key.push_back(static_cast<int32_t>(client.scope));
    return key;
  }

  std::vector<int32_t>& Row(const Client& client, int position) {
    const int size = limits_.block_size;
    return rows_.at(client.blocks()[position / size] * size + position % size);
  }

  std::vector<int32_t>& WindowRow(const Client& client, int position) {
    const int size = limits_.block_size;
    return window_rows_.at(client.window_blocks()[position / size] * size + position % size);
  }

  void ReadWindows(const StepPlan& plan) {
    if (limits_.lookback == 0) return;
    for (const Chunk& chunk : plan.chunks) {
      const Client& client = *static_cast<Client*>(chunk.sequence);
      for (int p = std::max(chunk.first - limits_.lookback, 0); p < chunk.end(); ++p) {
        ASSERT_EQ(WindowRow(client, p), Key(client, p));
      }
      reused_ += chunk.first == client.reused() ? chunk.first : 0;
    }
  }

  void Write(const StepPlan& plan) {
    std::set<const void*> written;
    for (const Chunk& chunk : plan.chunks) {
      const Client& client = *static_cast<Client*>(chunk.sequence);
      ASSERT_GT(chunk.count, 0);
      ASSERT_LE(chunk.end(), std::ssize(client.tokens));
      for (int p = chunk.first; p < chunk.end(); ++p) {
        EXPECT_TRUE(written.insert(&Row(client, p)).second);
        Row(client, p) = Key(client, p);
        if (limits_.lookback > 0) WindowRow(client, p) = Key(client, p);
      }
    }
    EXPECT_LE(std::ssize(written), limits_.max_tokens);
  }

  void Copy(const StepPlan& plan) {
    for (const BlockCopy& copy : plan.copies) {
      EXPECT_EQ(std::ranges::count(plan.copies, copy.from, &BlockCopy::to), 0);
      std::copy_n(rows_.begin() + copy.from * limits_.block_size, copy.rows,
                  rows_.begin() + copy.to * limits_.block_size);
      ++copies_;
    }
  }

  void Leave(Client& client) {
    // A step that was planned ahead has started, and writes its rows whoever leaves.
    if (const auto chunk = std::ranges::find(ahead_, &client, &Chunk::sequence);
        chunk != ahead_.end()) {
      Write({{*chunk}});
      ahead_.erase(chunk);
    }
    scheduler_.Remove(client);
    clients_.erase(client.id);
  }

  void ExpectThePoolCountsTheHeldBlocks() const {
    std::set<int32_t> held;
    for (const auto& [id, client] : clients_) {
      held.insert(client->blocks().begin(), client->blocks().end());
    }
    EXPECT_EQ(std::ssize(held), scheduler_.pool().held());
    EXPECT_LE(scheduler_.window_pool().held(),
              scheduler_.running() * (limits_.blocks_behind() + 1));
  }

  const Scheduler::Limits limits_;
  Scheduler scheduler_;
  std::vector<std::vector<int32_t>> rows_, window_rows_;
  std::map<int, std::unique_ptr<Client>> clients_;
  std::vector<Chunk> ahead_;  // the next step, if it has been planned already
  int next_id_ = 1;
  int64_t copies_ = 0, reused_ = 0, planned_ahead_ = 0;
  std::mt19937 random_;
};

TEST(Scheduler, EverySequenceSeesItsOwnKeysAndFinishesUnderRandomLoad) {
  int64_t preemptions = 0, evictions = 0, copies = 0, reused = 0, ahead = 0;
  for (uint32_t seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    World world({up_to(8), up_to(24), up_to(5), up_to(12), seed < 300 ? 0 : up_to(9)}, seed);
    for (int turn = 0; turn < 200; ++turn) {
      if (world.Below(10) == 0) world.Arrive();
      if (world.Below(25) == 0) world.CancelOne();
      world.Step();
    }
    for (int turn = 0; turn < 10000 && !world.scheduler().idle(); ++turn) world.Step();
    EXPECT_TRUE(world.scheduler().idle());
    EXPECT_EQ(world.scheduler().pool().held(), 0);
    EXPECT_EQ(world.scheduler().window_pool().held(), 0);
    preemptions += world.scheduler().preemptions();
    evictions += world.scheduler().pool().evictions();
    copies += world.copies();
    ahead += world.planned_ahead();
    reused += world.reused_with_windows();
  }
  EXPECT_GT(std::min({preemptions, evictions, copies, reused, ahead}), 100);
}

std::vector<int32_t> Counting(int first, int count) {
  std::vector<int32_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

TEST(Scheduler, ADecodeGoesOnBesideAChunkedPrefill) {
  Scheduler scheduler({.max_sequences = 2, .max_tokens = 4, .block_size = 4, .blocks = 10});
  Client decoding({0}), long_prompt(Counting(1, 9));
  scheduler.Add(decoding);
  scheduler.Add(long_prompt);
  for (int step = 0; step < 3; ++step) {
    const std::vector<Chunk> chunks = scheduler.Plan().chunks;
    scheduler.Finish();
    ASSERT_EQ(chunks.size(), 2);
    EXPECT_EQ(std::pair(chunks[0].first, chunks[0].count), std::pair(step, 1));
    EXPECT_EQ(std::pair(chunks[1].first, chunks[1].count), std::pair(3 * step, 3));
    decoding.Append(0);
  }
}

TEST(Scheduler, AGroupPrefillsOnceInOneStepAndSharesItsFullBlocks) {
  for (const int length : {1, 7, 8, 9, 11}) {
    Scheduler scheduler({.max_sequences = 5, .max_tokens = 99, .block_size = 4, .blocks = 99});
    std::deque<Client> group;
    for (int i = 0; i < 5; ++i) scheduler.Add(group.emplace_back(Counting(0, length)));
    std::vector<int> counts;
    for (const Chunk& chunk : scheduler.Plan().chunks) counts.push_back(chunk.count);
    scheduler.Finish();
    EXPECT_EQ(counts, (std::vector{length, 1, 1, 1, 1}));
    EXPECT_EQ(scheduler.pool().held(), (length - 1) / 4 + 5);
  }
}

// Runs a sequence until it has `length` tokens, and returns how many came from the cache.
int Reused(Scheduler& scheduler, std::vector<int32_t> prompt, int length = 0) {
  Client client(std::move(prompt));
  scheduler.Add(client);
  for (bool done = false; !done;) {
    const int end = scheduler.Plan().chunks.at(0).end();
    scheduler.Finish();
    if (end < std::ssize(client.tokens)) continue;
    done = end >= length;
    if (!done) client.Append(client.own.back() + 1);
  }
  scheduler.Remove(client);
  return client.reused();
}

constexpr Scheduler::Limits kWindowed{
    .max_sequences = 8, .max_tokens = 16, .block_size = 4, .blocks = 9999, .lookback = 7};

TEST(Scheduler, BlocksBehindAWindowAreFreed) {
  Scheduler scheduler(kWindowed);
  Reused(scheduler, Counting(0, 1001), 10000);
  EXPECT_EQ(scheduler.pool().cached(), 2500);
  EXPECT_EQ(scheduler.window_pool().cached(), 4);  // two at the prompt's end, and two at its own
  EXPECT_EQ(scheduler.window_pool().evictions(), 0);
}

TEST(Scheduler, APrefixIsReusedWhereItsWindowWasKept) {
  Scheduler scheduler(kWindowed);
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

TEST(Scheduler, EvictsWhatWasUsedLongestAgoAndAnEndBeforeItsBeginning) {
  Scheduler scheduler({.max_sequences = 1, .max_tokens = 99, .block_size = 2, .blocks = 6});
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
