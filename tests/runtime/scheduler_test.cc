#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>

#include "tests/runtime/scheduler_world.h"

namespace lockstep {
namespace {

TEST(Scheduler, EverySequenceSeesItsOwnKeysAndFinishesUnderRandomLoad) {
  int64_t preemptions = 0, evictions = 0, copies = 0, reused = 0, overlapped = 0;
  int64_t later_waves = 0, state_evictions = 0, accepted = 0, rejected = 0;
  for (uint32_t seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    std::vector<int> lookbacks(seed < 300 ? 0 : seed < 600 ? 1 : seed < 900 ? 3 : seed / 1300);
    for (int& lookback : lookbacks) lookback = up_to(9);
    SchedulingLimits limits{up_to(8), up_to(24), up_to(5), up_to(12)};
    if (seed >= 900) limits.cached_prefixes = seed % 2 == 0 ? 0 : up_to(9);
    if (seed % 3 > 0) limits.max_drafts = up_to(7);
    World world(seed < 900 ? WithWindows(lookbacks) : WithStates(lookbacks), limits, seed);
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
    later_waves += world.later_waves();
    state_evictions += cache.usage().state_evictions;
    copies += world.copies();
    if (seed >= 1300) accepted += world.accepted_drafts();  // with all three kinds of group
    if (seed >= 1300) rejected += world.rejected_drafts();
    overlapped += world.overlapped_chunks();
    reused += world.reused_with_several_windows();
  }
  EXPECT_GT(std::min({preemptions, evictions, copies, reused, overlapped, later_waves,
                      state_evictions, accepted, rejected}),
            100);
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
int Reused(Scheduler& scheduler, std::vector<int32_t> prompt, int length = 0,
           bool scores_prompt = false) {
  Client client(std::move(prompt));
  if (scores_prompt) client.reusable = 0;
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
  Reused(scheduler, Counting(0, 1004), 10000);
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

TEST(Scheduler, APrefixIsReusedWhereItsStateWasKept) {
  Scheduler scheduler(WithStates(), kRoomy);
  EXPECT_EQ(Reused(scheduler, Counting(0, 102), 203), 0);
  EXPECT_EQ(scheduler.cache().pool(1).cached(), 3) << "two at the prompt's end, and one at its own";
  EXPECT_EQ(Reused(scheduler, Counting(0, 102)), 100) << "another sample of the prompt";
  EXPECT_EQ(Reused(scheduler, Counting(0, 250)), 200) << "the next turn";
  EXPECT_EQ(scheduler.cache().usage().recomputed_tokens, 0);

  const auto after_a_system_prompt = [&](int32_t token) {
    std::vector<int32_t> prompt = Counting(0, 50);
    prompt.resize(90, token);
    return Reused(scheduler, prompt);
  };
  EXPECT_EQ(after_a_system_prompt(1), 0) << "the first to leave there finds no snapshot";
  EXPECT_EQ(after_a_system_prompt(2), 48);
  EXPECT_EQ(scheduler.cache().usage().recomputed_tokens, 48);
}

TEST(Scheduler, ThePromptsSnapshotOutlivesItsReplyThoughTheNextTurnLacksItsLastTokens) {
  for (int length = 100; length < 104; ++length) {
    for (const bool scores_prompt : {false, true}) {
      Scheduler scheduler(WithStates(), kRoomy);
      Reused(scheduler, Counting(0, length), 150, scores_prompt);
      std::vector<int32_t> next_turn = Counting(0, length - 4);
      next_turn.resize(130, 0);
      EXPECT_EQ(Reused(scheduler, next_turn), 96) << length;
      EXPECT_EQ(Reused(scheduler, Counting(0, length)), (length - 1) / 4 * 4);
    }
  }
}

TEST(Scheduler, ManyGroupsWithRecurrentStatesPrefillOnceInOneStep) {
  Scheduler scheduler(
      WithStates(),
      {.max_sequences = 6, .max_tokens = 99, .block_size = 4, .blocks = 99, .cached_prefixes = 4});
  std::deque<Client> samples;
  for (int i = 0; i < 6; ++i) scheduler.Add(samples.emplace_back(Counting(i / 3, 11)));
  Batch batch;
  batch.groups.resize(2);
  std::vector<int> counts;
  for (const Chunk& chunk : scheduler.Plan()) {
    counts.push_back(chunk.count);
    scheduler.cache().Describe(*chunk.sequence, chunk.first, chunk.end(), batch);
  }
  EXPECT_EQ(counts, (std::vector{11, 3, 3, 11, 3, 3}));
  EXPECT_EQ(batch.waves(), 2);
}

TEST(Scheduler, WithNoRoomForSnapshotsAFullBatchDecodesInPlace) {
  Scheduler scheduler(WithStates(), kRoomy);
  std::deque<Client> samples;
  for (int i = 0; i < 8; ++i) scheduler.Add(samples.emplace_back(Counting(i, 1)));
  for (int step = 0; step < 30; ++step) {
    ASSERT_EQ(scheduler.Plan().size(), 8) << step;
    scheduler.Finish();
    for (Client& sample : samples) sample.Append(0);
  }
}

TEST(Scheduler, DraftsTakeOnlyWhatThePlanHasLeft) {
  const auto granted = [](const CacheSpec& cache, SchedulingLimits limits) {
    limits.max_drafts = 5;
    Scheduler scheduler(cache, limits);
    Client first({1}), second({2});
    scheduler.Add(first);
    scheduler.Add(second);
    scheduler.Plan();
    scheduler.AddDrafts(0, 5);
    scheduler.AddDrafts(1, 5);
    EXPECT_EQ(scheduler.preemptions(), 0);
    return std::pair(scheduler.chunks().at(0).drafts, scheduler.chunks().at(1).drafts);
  };
  EXPECT_EQ(granted({}, kRoomy), std::pair(5, 5));
  EXPECT_EQ(granted({}, {2, 9, 4, 99}), std::pair(5, 2)) << "tokens";
  EXPECT_EQ(granted({}, {2, 99, 4, 3}), std::pair(5, 3)) << "blocks";
  EXPECT_EQ(granted(WithStates(), {3, 99, 4, 99, 50}), std::pair(5, 3)) << "states";
}

TEST(Scheduler, AcceptedDraftsLeaveTheSnapshotThatPlainStepsWould) {
  SchedulingLimits limits = kRoomy;
  limits.max_drafts = 7;
  Scheduler scheduler(WithStates(), limits);
  Client client({0});
  scheduler.Add(client);
  scheduler.Plan();
  scheduler.AddDrafts(0, 7);
  scheduler.Finish();
  for (int token = 1; token <= 5; ++token) {
    client.Append(token);
    scheduler.AcceptDraft(client);
  }
  scheduler.Remove(client);
  EXPECT_EQ(Reused(scheduler, Counting(0, 20)), 4);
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
