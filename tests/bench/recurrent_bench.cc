// kernel_bench's entries for the ops of Gated DeltaNet, in the shape of Qwen3.5-35B-A3B. The
// arguments are the sequences, and each one's tokens.

#include <benchmark/benchmark.h>

#include <cstdint>
#include <vector>

#include "tests/bench/kernel_bench.h"

namespace lockstep {
namespace {

constexpr int kKeyHeads = 16;
constexpr int kValueHeads = 32;
constexpr int kHeadDim = 128;
constexpr int kTaps = 4;
constexpr int kKeyCols = kKeyHeads * kHeadDim;
constexpr int kValueCols = kValueHeads * kHeadDim;
constexpr int kChannels = 2 * kKeyCols + kValueCols;

// Each sequence goes on from a state of its own, and stores its last one in the same place.
struct Sequences {
  Sequences(Bench& bench, const benchmark::State& state, int width, DType dtype)
      : count(state.range(0)),
        tokens(state.range(1)),
        bytes(int64_t{count} * width * SizeOf(dtype)),
        states(bench.Noise(CopiesBeyondCache(bytes) * count, width, dtype)),
        stores(count * tokens, kNoRow) {
    for (int i = 0; i < count; ++i) {
      sequences.push_back({i * tokens, tokens, i});
      stores[(i + 1) * tokens - 1] = i;
    }
  }

  int rows() const { return count * tokens; }
  RecurrentBatch batch() const { return {sequences.data(), count, stores.data(), 1, tokens}; }
  Matrix NextLayer() { return states.Rows(turn++ * count % states.rows, count); }

  int count;
  int tokens;
  int64_t bytes;  // of one layer's states
  Matrix states;
  std::vector<int32_t> stores;
  std::vector<RecurrentSequence> sequences;
  int64_t turn = 0;
};

void CausalConv(benchmark::State& state) {
  Bench bench(state);
  Sequences sequences(bench, state, (kTaps - 1) * kChannels, kBf16);
  CausalConvArgs args{.x = bench.Noise(sequences.rows(), kChannels),
                      .weight = bench.Floats(kChannels * kTaps),
                      .taps = kTaps,
                      .batch = sequences.batch(),
                      .out = bench.Noise(sequences.rows(), kChannels)};
  for (auto _ : state) {
    args.states = sequences.NextLayer();
    bench->ops().CausalConv(args);
  }
}

// An element of a state takes a multiplication and three multiply-adds for each token.
void DeltaRule(benchmark::State& state) {
  Bench bench(state);
  Sequences sequences(bench, state, kHeadDim * kValueCols, DType::kF32);
  const Matrix qkv = bench.Noise(sequences.rows(), kChannels);
  DeltaRuleArgs args{.q = qkv.Cols(0, kKeyCols),
                     .k = qkv.Cols(kKeyCols, kKeyCols),
                     .v = qkv.Cols(2 * kKeyCols, kValueCols),
                     .b = bench.Noise(qkv.rows, kValueHeads),
                     .a = bench.Noise(qkv.rows, kValueHeads),
                     .a_log = bench.Floats(kValueHeads),
                     .dt_bias = bench.Floats(kValueHeads),
                     .key_dim = kHeadDim,
                     .batch = sequences.batch(),
                     .out = bench.Noise(qkv.rows, kValueCols)};
  for (auto _ : state) {
    args.states = sequences.NextLayer();
    bench->ops().DeltaRule(args);
  }
  bench.Report(2.0 * sequences.bytes, 7.0 * qkv.rows * kHeadDim * kValueCols);
}

void GatedNorm(benchmark::State& state) {
  Bench bench(state);
  const int rows = state.range(0) * state.range(1);
  const GatedNormArgs args{.x = bench.Noise(rows, kValueCols),
                           .gate = bench.Noise(rows, kValueCols),
                           .weight = bench.Floats(kHeadDim),
                           .width = kHeadDim,
                           .out = bench.Noise(rows, kValueCols)};
  for (auto _ : state) bench->ops().GatedNorm(args);
}

// The gate of the full attention layers, which is as wide.
void SigmoidGate(benchmark::State& state) {
  Bench bench(state);
  const int rows = state.range(0) * state.range(1);
  const SigmoidGateArgs args{.x = bench.Noise(rows, kValueCols),
                             .gate = bench.Noise(rows, kValueCols),
                             .out = bench.Noise(rows, kValueCols)};
  for (auto _ : state) bench->ops().SigmoidGate(args);
}

void Steps(Benchmark* bench) { Timed(bench->Args({1, 1})->Args({32, 1})->Args({1, 512})); }

BENCHMARK(CausalConv)->Apply(Steps);
BENCHMARK(DeltaRule)->Apply(Steps);
BENCHMARK(GatedNorm)->Apply(Steps);
BENCHMARK(SigmoidGate)->Apply(Steps);

}  // namespace
}  // namespace lockstep
