// How the costs of scheduling, drafting and tokenising grow, at a usual size and at ten times it.
//
//   scaling_bench [benchmark flags] TOKENIZER_JSON
//
// `per_token` and `per_byte` are CPU time. A quadratic cost would make them grow tenfold.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "base/check.h"
#include "loaders/tokenizer/tokenizer.h"
#include "runtime/engine/ngram_index.h"
#include "runtime/engine/scheduler.h"

namespace lockstep {
namespace {

constexpr int kGroupSize = 16;
constexpr int kBlockSize = 16;
constexpr int kCachedPrompts = 8;  // so that the KV cache is always full
constexpr int kVocabulary = 150'000;

benchmark::Counter TimePer(int64_t units) {
  return {static_cast<double>(units),
          benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert};
}

struct Sample : Sequence {
  int tokens_to_go = 0;
  std::vector<int32_t> own;

  // As in the engine, it shares its group's prompt until it has a token of its own.
  void Append(int32_t token) {
    if (own.empty()) own.assign(tokens.begin(), tokens.end());
    own.push_back(token);
    Set(own);
  }
  void Set(std::span<const int32_t> all) {
    tokens = all;
    reusable = static_cast<int>(all.size()) - 1;
  }
};

void Drain(Scheduler& scheduler, std::minstd_rand& random) {
  while (!scheduler.idle()) {
    const std::vector<Chunk>& chunks = scheduler.Plan();
    scheduler.Finish();
    for (const Chunk& chunk : chunks) {
      auto& sample = static_cast<Sample&>(*chunk.sequence);
      if (chunk.end() < std::ssize(sample.tokens)) continue;
      if (--sample.tokens_to_go > 0) {
        sample.Append(static_cast<int32_t>(random() % kVocabulary));
      } else {
        scheduler.Remove(sample);
        sample.own = std::vector<int32_t>();
      }
    }
  }
}

// The whole queue arrives at once, in groups. Every fourth group repeats the prompt before it, and
// the outputs are long-tailed, with a mean of 1/32 of the prompt.
void Schedule(benchmark::State& state) {
  const int queue = static_cast<int>(state.range(0)), prompt = static_cast<int>(state.range(1));
  std::minstd_rand random(1);
  std::vector<int32_t> text(prompt + queue);  // Each prompt is a window on it.
  std::ranges::generate(text, [&] { return random() % kVocabulary; });
  int64_t tokens = 0;
  for ([[maybe_unused]] auto iteration : state) {
    Scheduler scheduler({}, {.max_sequences = 256,
                             .max_tokens = 8192,
                             .block_size = kBlockSize,
                             .blocks = kCachedPrompts * prompt / kBlockSize});
    std::vector<Sample> samples(queue);
    std::geometric_distribution<int> output(32.0 / prompt);
    random.seed(2);
    tokens = 0;
    for (int i = 0; i < queue; ++i) {
      const int group = i / kGroupSize;
      samples[i].Set(std::span(text).subspan(group - (group % 4 == 3), prompt));
      samples[i].tokens_to_go = 1 + std::min(output(random), prompt);
      tokens += prompt + samples[i].tokens_to_go;
      scheduler.Add(samples[i]);
    }
    Drain(scheduler, random);
    const BlockPool& pool = scheduler.cache().pool(0);
    LS_CHECK(pool.held() == 0 && pool.evictions() > 0 && scheduler.preemptions() > 0);
    state.counters["preemptions"] = static_cast<double>(scheduler.preemptions());
  }
  state.counters["per_token"] = TimePer(tokens);
}
BENCHMARK(Schedule)
    ->ArgNames({"queue", "prompt"})
    ->ArgsProduct({{4000, 40'000}, {8200, 82'000}})
    ->Unit(benchmark::kMillisecond);

// For each token of a text, it predicts the token and then indexes it. Random tokens are the worst
// case, since every run is new.
void Draft(benchmark::State& state) {
  std::minstd_rand random(1);
  std::vector<int32_t> text(state.range(0));
  std::ranges::generate(text, [&] { return random() % kVocabulary; });
  for ([[maybe_unused]] auto iteration : state) {
    NgramIndex index(1, 8);
    for (size_t end = 0; end < text.size(); ++end) {
      benchmark::DoNotOptimize(index.Predict(std::span(text).first(end)));
      index.Add(std::span(text).first(end + 1));
    }
  }
  state.counters["per_token"] = TimePer(std::ssize(text));
}
BENCHMARK(Draft)->ArgName("context")->Arg(8200)->Arg(82'000)->Unit(benchmark::kMillisecond);

// A text is one kind of unit, chosen at random until it is long enough.
struct TextKind {
  const char* name;
  std::vector<std::string> units;
};

std::vector<TextKind> TextKinds() {
  return {
      {"prose", {" the", " rollout", " Samples", " of", " 1729", ",", ".\n", " naïve", " 专家"}},
      {"one_word", {"a", "e", "i", "n", "r", "s", "t"}},
      {"one_letter", {"a"}},
      {"spaces", {" "}},
      {"white_space", {" ", " ", "\t", "\n"}},
      {"digits", {"0", "1", "7"}},
      {"punctuation", {"-", "=", "<", "|"}},
      {"combining_marks", {"\u0301", "\u0323"}},
      {"special_tokens", {"<|im_start|>", "<|im_", "<|end_of_text|>"}}};
}

void Tokenize(benchmark::State& state, const Tokenizer& tokenizer, const TextKind& kind) {
  std::minstd_rand random(1);
  std::string text;
  while (std::ssize(text) < state.range(0)) text += kind.units[random() % kind.units.size()];
  text += "x";  // A pattern that looks for the end of a run must then give some of it back.
  for ([[maybe_unused]] auto iteration : state) {
    const auto ids = tokenizer.Encode(text, /*add_special_tokens=*/false);
    LS_CHECK(ids.ok() && !ids->empty());
  }
  state.counters["per_byte"] = TimePer(std::ssize(text));
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (argc != 2) {
    std::fputs("usage: scaling_bench [benchmark flags] TOKENIZER_JSON\n", stderr);
    return 2;
  }
  const auto tokenizer = lockstep::Tokenizer::Load(argv[1]);
  if (!tokenizer.ok()) {
    std::fprintf(stderr, "%s\n", tokenizer.status().ToString().c_str());
    return 1;
  }
  for (const lockstep::TextKind& kind : lockstep::TextKinds()) {
    const auto run = [&, kind](benchmark::State& state) { Tokenize(state, **tokenizer, kind); };
    // 32 kB of prose is about 8,000 tokens.
    benchmark::RegisterBenchmark((std::string("Tokenize/") + kind.name).c_str(), run)
        ->Arg(32'000)
        ->Arg(320'000)
        ->Unit(benchmark::kMillisecond);
  }
  benchmark::RunSpecifiedBenchmarks();
}
