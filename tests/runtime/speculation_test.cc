// Whatever a drafter proposes, every sample is what it would have been without one.

#include <gtest/gtest.h>

#include <numeric>

#include "tests/runtime/traffic.h"

namespace lockstep {
namespace {

using Method = SpeculationOptions::Method;

constexpr int kVocabulary = 50;

// Knows what each sample will be, and drafts that with a wrong token at every `wrong_every`th
// position, or at none if that is 0.
class ScriptedDrafter final : public Drafter {
 public:
  ScriptedDrafter(const std::vector<Outcome>& outcomes, int wrong_every)
      : outcomes_(outcomes), wrong_every_(wrong_every) {}

  void Propose(const Task& sample, int most, Drafts& drafts) override {
    const Outcome& outcome = outcomes_.at(sample.ticket - 1);
    const auto found = outcome.find(sample.slot);
    for (size_t i = sample.tokens.size() - sample.prompt().size(); drafts.size() < most; ++i) {
      const bool known = found != outcome.end() && i < found->second.tokens.size();
      if (!known && wrong_every_ < 2) return;
      const bool wrong = wrong_every_ > 0 && i % wrong_every_ == 0;
      drafts.Append(known ? (found->second.tokens[i] + (wrong ? 1 : 0)) % kVocabulary : 0, 1);
    }
  }

 private:
  const std::vector<Outcome>& outcomes_;
  const int wrong_every_;
};

DrafterFactory Scripted(const std::vector<Outcome>& outcomes, int wrong_every) {
  return [&outcomes, wrong_every](const ModelInfo&) {
    return std::make_unique<ScriptedDrafter>(outcomes, wrong_every);
  };
}

SpeculationOptions Always(int tokens, Method method = Method::kNgram) {
  return {.method = method, .tokens = tokens, .adaptive = false};
}

std::unique_ptr<Backend> Hopper() {
  return std::make_unique<ReferenceBackend>(Arithmetic::kHopper);
}

ModelSpec WithMtp(ModelSpec spec) {
  spec.mtp = MtpSpec{SpecOf(kTinyConfig).layers[0]};
  return spec;
}

// Most have penalties, which must count the drafts before each row.
std::vector<GenerateRequest> PenalizedTraffic(uint32_t seed, int count, int longest) {
  std::vector<GenerateRequest> requests = Traffic(seed, count, longest);
  for (int i = 0; i < count; ++i) {
    SamplingParams& sampling = requests[i].sampling;
    if (seed % 2 == 0 && i % 3 > 0) sampling.frequency_penalty = i % 2 == 0 ? 0.4f : -0.4f;
    if (seed % 2 == 0 && i % 4 > 1) sampling.repetition_penalty = 1.5f;
    if (i % 2 == 0) sampling.stop_token_ids.resize(1);
  }
  return requests;
}

enum class Groups : uint8_t { kFullAttention, kRecurrent, kEveryKind };

class UnderRandomLoad : public testing::TestWithParam<Groups> {
 protected:
  static ModelSpec Spec() {
    if (GetParam() == Groups::kFullAttention) return SpecOf(kTinyConfig);
    return GetParam() == Groups::kRecurrent ? RecurrentSpec() : HybridSpec();
  }
};

TEST_P(UnderRandomLoad, NoDrafterChangesABit) {
  int64_t preemptions = 0, failures = 0, ngram_hits = 0, mtp_hits = 0, rejected = 0;
  int overlapped_steps = 0, mtp_feeds = 0;
  const uint32_t seeds = GetParam() == Groups::kEveryKind ? 4 : 12;
  for (uint32_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const std::vector<GenerateRequest> requests = PenalizedTraffic(seed, 12, 30);
    const std::vector<Outcome> alone =
        Serve(FlakyBackend(nullptr), {.max_num_seqs = 1}, requests, Spec());
    failures += std::ranges::count(alone, Outcome());

    const int block = 1 + static_cast<int>(seed % 5), tokens = 1 + static_cast<int>(seed * 5 % 7);
    ModelOptions options{.max_num_seqs = 2 + static_cast<int>(seed * 3 % 11),
                         .max_num_batched_tokens = seed % 4 == 1 ? 11 : 64,
                         .block_size = block,
                         .num_kv_blocks = (seed % 3 == 1 ? 50 : 400) / block,
                         .state_snapshots = seed % 4 * 5};
    const auto serve = [&](const SpeculationOptions& speculation, const DrafterFactory& drafter) {
      options.speculation = speculation;
      EngineStats stats;
      const bool mtp = speculation.method == Method::kMtp;
      int* feeds = mtp ? &mtp_feeds : &overlapped_steps;
      EXPECT_EQ(Serve(FlakyBackend(seed % 4 < 2 ? feeds : nullptr), options, requests,
                      mtp ? WithMtp(Spec()) : Spec(), drafter, &stats),
                alone);
      EXPECT_GT(stats.draft_tokens, 0);
      preemptions += stats.preemptions;
      return stats;
    };
    const EngineStats right = serve(Always(tokens), Scripted(alone, 0));
    EXPECT_EQ(right.accepted_tokens, right.draft_tokens);
    EXPECT_EQ(serve(Always(tokens), Scripted(alone, 1)).accepted_tokens, 0);
    const EngineStats mixed = serve(Always(tokens), Scripted(alone, 4));
    rejected += mixed.draft_tokens - mixed.accepted_tokens;
    ngram_hits += serve({Method::kNgram, tokens, seed % 3 == 0}, MakeDrafter).accepted_tokens;
    mtp_hits += serve({Method::kMtp, tokens, seed % 3 == 0}, MakeDrafter).accepted_tokens;
  }
  EXPECT_GT(std::min({preemptions, failures, ngram_hits, mtp_hits, rejected}), 0);
  EXPECT_GT(std::min(overlapped_steps, mtp_feeds), 0);
}

TEST_P(UnderRandomLoad, NorDoesOneInTheGraphsOfTheEmulator) {
  const std::vector<GenerateRequest> requests = PenalizedTraffic(2, 4, 16);
  const std::vector<Outcome> alone = Serve(Hopper(), {.max_num_seqs = 1}, requests, Spec());
  for (const int wrong_every : {0, 1, 3}) {
    const ModelOptions options{
        .max_num_seqs = 5, .block_size = 4, .autotune = false, .speculation = Always(3)};
    emulator::Trace trace;
    EngineStats stats;
    EXPECT_EQ(
        Serve(Emulated(trace), options, requests, Spec(), Scripted(alone, wrong_every), &stats),
        alone);
    EXPECT_GT(stats.draft_tokens, 0);
    EXPECT_EQ(stats.accepted_tokens == 0, wrong_every == 1);
    EXPECT_GT(trace.replays, 0) << wrong_every;
  }
}

TEST_P(UnderRandomLoad, TheEmulatorsMtpHeadDraftsWhatTheReferencesDoes) {
  // A long tail of single steps, with no overlap to move the step in which drafting begins.
  std::vector<GenerateRequest> requests = PenalizedTraffic(4, 3, 20);
  for (GenerateRequest& request : requests) request.sampling.presence_penalty = 0.1f;
  const ModelOptions options{
      .block_size = 4, .autotune = false, .speculation = Always(3, Method::kMtp)};
  EngineStats expected, stats;
  emulator::Trace trace;
  const std::vector<Outcome> alone = Serve(Hopper(), {.max_num_seqs = 1}, requests, Spec());
  EXPECT_EQ(Serve(Hopper(), options, requests, WithMtp(Spec()), MakeDrafter, &expected), alone);
  EXPECT_EQ(Serve(Emulated(trace), options, requests, WithMtp(Spec()), MakeDrafter, &stats), alone);
  EXPECT_GT(expected.accepted_tokens, 0);
  EXPECT_EQ(std::pair(stats.draft_tokens, stats.accepted_tokens),
            std::pair(expected.draft_tokens, expected.accepted_tokens));
  EXPECT_GT(trace.replays, 0);
}

std::string NameOfGroups(const testing::TestParamInfo<Groups>& info) {
  constexpr const char* kNames[] = {"FullAttention", "Recurrent", "EveryKind"};
  return kNames[static_cast<int>(info.param)];
}

INSTANTIATE_TEST_SUITE_P(Speculation, UnderRandomLoad,
                         testing::Values(Groups::kFullAttention, Groups::kRecurrent,
                                         Groups::kEveryKind),
                         NameOfGroups);

std::vector<GenerateRequest> OneLongSample() {
  return {{.prompt = {1, 2, 3}, .sampling = {.max_tokens = 41, .seed = 7}}};
}

int64_t StepsOf(const EngineStats& stats) {
  return static_cast<int64_t>(
      std::reduce(stats.step_tokens.counts.begin(), stats.step_tokens.counts.end()));
}

TEST(Speculation, RightDraftsSaveTheirSteps) {
  const std::vector<Outcome> alone = Serve(Hopper(), {}, OneLongSample());
  EngineStats stats;
  Serve(Hopper(), {.speculation = Always(4)}, OneLongSample(), SpecOf(kTinyConfig),
        Scripted(alone, 0), &stats);
  EXPECT_EQ(StepsOf(stats), 1 + 40 / 5);
  EXPECT_EQ(std::tuple(stats.drafts, stats.draft_tokens, stats.accepted_tokens),
            std::tuple(8, 32, 32));
}

TEST(Speculation, ScarceRoomIsSharedAmongTheSamples) {
  std::vector<GenerateRequest> requests = OneLongSample();
  requests[0].sampling.n = 2;
  const std::vector<Outcome> alone = Serve(Hopper(), {}, requests);
  EngineStats stats;
  Serve(Hopper(), {.max_num_batched_tokens = 4, .speculation = Always(4)}, requests,
        SpecOf(kTinyConfig), Scripted(alone, 0), &stats);
  EXPECT_EQ(std::pair(stats.drafts, stats.draft_tokens), (std::pair<int64_t, int64_t>(40, 40)));
}

TEST(Speculation, StepsThatHaveNoRoomForDraftsStillOverlap) {
  const std::vector<Outcome> alone = Serve(Hopper(), {}, OneLongSample());
  const auto overlapped = [&](const SpeculationOptions& speculation) {
    emulator::Trace trace;
    Serve(Emulated(trace),
          {.max_num_batched_tokens = 1, .autotune = false, .speculation = speculation},
          OneLongSample(), SpecOf(kTinyConfig), Scripted(alone, 0));
    return trace.launches;  // An overlapped step has one more.
  };
  EXPECT_EQ(overlapped(Always(4)), overlapped({}));
}

TEST(Speculation, ARequestCanDoWithout) {
  std::vector<GenerateRequest> requests = OneLongSample();
  requests[0].speculate = false;
  const std::vector<Outcome> alone = Serve(Hopper(), {}, requests);
  EngineStats stats;
  Serve(Hopper(), {.speculation = Always(4)}, requests, SpecOf(kTinyConfig), Scripted(alone, 0),
        &stats);
  EXPECT_EQ(StepsOf(stats), 41);
}

TEST(Speculation, NgramsComeFromAnotherSampleOfTheSamePromptAlone) {
  // With one seed, the later request repeats the earlier one, which has ended by then.
  const auto accepted_after = [](const std::vector<int32_t>& earlier_prompt) {
    std::vector<GenerateRequest> requests = {OneLongSample()[0], OneLongSample()[0]};
    requests[0].prompt = earlier_prompt;
    EngineStats stats;
    SpeculationOptions speculation = Always(4);
    speculation.shortest_ngram = 3;
    Serve(Hopper(), {.max_num_seqs = 1, .speculation = speculation}, requests, SpecOf(kTinyConfig),
          MakeDrafter, &stats);
    return stats.accepted_tokens;
  };
  EXPECT_EQ(accepted_after({1, 2, 3}), 32);
  EXPECT_EQ(accepted_after({0, 2, 3}), 0);
}

// One token's embedding is NaN, as an untrained one's may be, and it reaches the queries before it
// in its sequence, as AttentionArgs allows.
struct PoisonedOps : FakeOps {
  static constexpr int32_t kToken = 49;

  PoisonedOps() : FakeOps(Arithmetic::kFma) {}
  void Embed(const EmbedArgs& args) override {
    ReferenceOps::Embed(args);
    if (std::ranges::count(std::span(args.token_ids, args.out.rows), kToken) == 0) return;
    for (int row = 0; row < args.out.rows; ++row) args.out.Set(row, 0, NAN);
  }
};

TEST(Speculation, ADraftThatIsNotFiniteDoesNotFailItsSample) {
  struct Poisoner final : Drafter {
    void Propose(const Task& sample, int most, Drafts& drafts) override {
      if (most > 0 && sample.tokens.size() == 8) drafts.Append(PoisonedOps::kToken, 1);
    }
  };
  std::vector<GenerateRequest> requests = OneLongSample();
  requests[0].sampling.logit_bias = {{PoisonedOps::kToken, -100.0f}};
  const auto backend = [] { return std::make_unique<FakeBackend>(PoisonedOps()); };
  const std::vector<Outcome> alone = Serve(backend(), {}, requests);
  ASSERT_EQ(alone[0].at(0).tokens.size(), 41);
  EngineStats stats;
  EXPECT_EQ(
      Serve(
          backend(), {.block_size = 4, .speculation = Always(1)}, requests, SpecOf(kTinyConfig),
          [](const ModelInfo&) { return std::make_unique<Poisoner>(); }, &stats),
      alone);
  EXPECT_EQ(StepsOf(stats), 42);
}

TEST(Speculation, AStepWithDraftsIsAsFewLaunchesAsOneWithout) {
  const auto run = [](int tokens) {
    std::vector<GenerateRequest> requests = OneLongSample();
    requests[0].sampling.max_tokens = tokens;
    const std::vector<Outcome> alone = Serve(Hopper(), {}, requests);
    emulator::Trace trace;
    Serve(Emulated(trace), {.autotune = false, .speculation = Always(3)}, requests,
          SpecOf(kTinyConfig), Scripted(alone, 0));
    return trace;
  };
  const emulator::Trace shorter = run(1 + 3 * 4), longer = run(1 + 4 * 4);
  EXPECT_EQ(longer.graphs.back(), 2 + 2 * 8);
  EXPECT_EQ(longer.replays - shorter.replays, 1);
  EXPECT_EQ(longer.launches - shorter.launches, 4);  // It needs no Feed.
}

}  // namespace
}  // namespace lockstep
