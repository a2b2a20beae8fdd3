// Times the CPU kernels at the shapes of real models.
//
//   LOCKSTEP_THREADS=2 kernel_bench --benchmark_filter=Experts/qwen
//
// LOCKSTEP_CPU_TARGET names a target other than the best one, such as AVX2.
// LOCKSTEP_ARITHMETIC=hopper or ampere times the replay of that GPU.
//
// Compare `bytes` and `flops` with machine_limits. Weights and keys rotate through more memory than
// a cache holds, as they do in a forward pass. The conformance suite checks the results.

#include "tests/bench/kernel_bench.h"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace lockstep {
namespace {

struct Model {
  int hidden, heads, kv_heads, head_dim, experts, top_k, expert_width, vocabulary;
  SwiGluForm form = SwiGluForm::kSilu;  // kOai comes with biases
};

constexpr Model kQwen{2048, 32, 4, 128, 128, 8, 768, 151936};    // Qwen3-30B-A3B
constexpr Model kGranite{1024, 16, 8, 64, 32, 8, 512, 49155};    // granite-3.1-1b-a400m
constexpr Model kQwen35{2048, 16, 2, 256, 256, 8, 512, 248320};  // Qwen3.5-35B-A3B
constexpr Model kGptOss{2880, 64, 8, 64, 32, 4, 2880, 201088, SwiGluForm::kOai};  // gpt-oss-20b

constexpr Quantization kFp8Blocks{Encoding::kE4m3, 128, 128};
constexpr Quantization kFp8Channels{Encoding::kE4m3, 1, 1 << 20};
constexpr Quantization kMxfp4{Encoding::kE2m1, 1, kMxBlock};

void Dense(benchmark::State& state, int outputs, int inputs, bool packed) {
  Bench bench(state);
  const int rows = state.range(0);
  const int64_t bytes = int64_t{2} * outputs * inputs;
  const Weight all = bench.Weights(CopiesBeyondCache(bytes), outputs, inputs, packed);
  MatMulArgs args{.x = bench.Noise(rows, inputs), .weight = all, .out = bench.Noise(rows, outputs)};
  args.weight.groups = 1;
  int turn = 0;
  for (auto _ : state) {
    args.weight.data = all.GroupData(turn++ % all.groups);
    bench->ops().MatMul(args);
  }
  bench.Report(bytes, static_cast<double>(bytes) * rows);
}

void Blocks(benchmark::State& state, int groups, int outputs, int inputs) {
  Bench bench(state);
  const int rows = state.range(0);
  const int64_t bytes = int64_t{2} * groups * outputs * inputs;
  const Weight all = bench.Weights(groups * CopiesBeyondCache(bytes), outputs, inputs);
  BlockMatMulArgs args{bench.Noise(rows, groups * inputs), inputs, all,
                       bench.Noise(rows, groups * outputs), outputs};
  args.weight.groups = groups;
  int turn = 0;
  for (auto _ : state) {
    args.weight.data = all.GroupData(turn++ * groups % all.groups);
    bench->ops().BlockMatMul(args);
  }
  bench.Report(bytes, static_cast<double>(bytes) * rows);
}

// The GEMMs of one layer of a dense model.
void DenseLayer(benchmark::State& state, int hidden, int qkv_width, int mlp_width) {
  Bench bench(state);
  const int rows = state.range(0);
  const int64_t bytes = int64_t{2} * hidden * (qkv_width + hidden + 3 * mlp_width);
  const int layers = CopiesBeyondCache(bytes);
  const Weight qkv = bench.Weights(layers, qkv_width, hidden);
  const Weight output = bench.Weights(layers, hidden, hidden);
  const Weight gate = bench.Weights(layers, mlp_width, hidden);
  const Weight up = bench.Weights(layers, mlp_width, hidden);
  const Weight down = bench.Weights(layers, hidden, mlp_width);
  const Matrix x = bench.Noise(rows, hidden);
  const Matrix projected = bench.Noise(rows, qkv_width);
  const Matrix inner = bench.Noise(rows, mlp_width);
  const Matrix out = bench.Noise(rows, hidden);
  int turn = 0;
  for (auto _ : state) {
    const int layer = turn++ % layers;
    bench->ops().MatMul({.x = x, .weight = qkv.Single(layer), .out = projected});
    bench->ops().MatMul(
        {.x = projected.Cols(0, hidden), .weight = output.Single(layer), .out = out});
    bench->ops().GatedMatMul(
        {.x = out, .gate = gate.Single(layer), .up = up.Single(layer), .out = inner});
    bench->ops().MatMul({.x = inner, .weight = down.Single(layer), .out = out});
  }
  bench.Report(bytes, static_cast<double>(bytes) * rows);
}

// A whole MoE layer, from the router logits to the combination.
void Experts(benchmark::State& state, const Model& model, Quantization blocks) {
  Bench bench(state);
  const int tokens = state.range(0);
  const int slots = tokens * model.top_k;
  const int64_t expert_bytes = int64_t{6} * model.hidden * model.expert_width;
  const int layers = CopiesBeyondCache(expert_bytes * model.experts);
  const int groups = layers * model.experts;
  const Weight gate = bench.Quantized(groups, model.expert_width, model.hidden, blocks);
  const Weight up = bench.Quantized(groups, model.expert_width, model.hidden, blocks);
  const Weight down = bench.Quantized(groups, model.hidden, model.expert_width, blocks);
  const float* router = bench.Floats(model.experts * model.hidden, 0.02f);

  const int bias_stride = std::max(model.hidden, model.expert_width);
  const float* bias =
      model.form == SwiGluForm::kOai ? bench.Floats(model.experts * bias_stride, 0.02f) : nullptr;

  constexpr int kBatches = 64;  // Each chooses other experts.
  const Matrix inputs = bench.Noise(kBatches * tokens, model.hidden);
  const Matrix logits = bench.Noise(tokens, model.experts, DType::kF32);
  const Matrix inner = bench.Noise(slots, model.expert_width);
  const Matrix rows = bench.Noise(slots, model.hidden);
  const Matrix out = bench.Noise(tokens, model.hidden);
  std::vector<int32_t> ids(slots), sources(slots), slot_rows(slots), offsets(model.experts + 1);
  std::vector<float> weights(slots);

  int turn = 0;
  double experts_read = 0;
  for (auto _ : state) {
    const Matrix x = inputs.Rows(turn % kBatches * tokens, tokens);
    const auto layer = [&, first = turn++ % layers * model.experts](Weight weight) {
      weight.data = weight.GroupData(first);
      weight.groups = model.experts;
      return weight;
    };
    bench->ops().RouterLogits({x, router, logits});
    bench->ops().Route({.logits = logits,
                        .rule = {.top_k = model.top_k, .normalize = true},
                        .expert_ids = ids.data(),
                        .weights = weights.data()});
    bench->ops().Dispatch({ids.data(), tokens, model.top_k, model.experts, offsets.data(),
                           sources.data(), slot_rows.data()});
    bench->ops().GatedMatMul({.x = x,
                              .gate = layer(gate),
                              .up = layer(up),
                              .gate_bias = bias,
                              .up_bias = bias,
                              .groups = {.offsets = offsets.data(),
                                         .sources = sources.data(),
                                         .bias_stride = bias_stride},
                              .out = inner,
                              .form = model.form});
    bench->ops().MatMul({.x = inner,
                         .weight = layer(down),
                         .bias = bias,
                         .groups = {.offsets = offsets.data(), .bias_stride = bias_stride},
                         .out = rows});
    bench->ops().Combine({rows, ids.data(), weights.data(), slot_rows.data(), model.top_k, out});
    for (int e = 0; e < model.experts; ++e) experts_read += offsets[e + 1] > offsets[e] ? 1 : 0;
  }
  const int64_t stored_bytes = 2 * (gate.group_stride + up.group_stride + down.group_stride);
  bench.Report(experts_read / turn * stored_bytes, static_cast<double>(expert_bytes) * slots);
}

void Router(benchmark::State& state, const Model& model) {
  Bench bench(state);
  const int tokens = state.range(0);
  const int size = model.experts * model.hidden;
  const int layers = CopiesBeyondCache(int64_t{4} * size);
  const float* weights = bench.Floats(layers * size, 0.02f);
  const Matrix x = bench.Noise(tokens, model.hidden);
  const Matrix logits = bench.Noise(tokens, model.experts);
  int64_t turn = 0;
  for (auto _ : state) bench->ops().RouterLogits({x, weights + turn++ % layers * size, logits});
  bench.Report(4.0 * size, 2.0 * size * tokens);
}

// The arguments are the sequences, and each one's queries and keys.
void Attention(benchmark::State& state, int heads, int kv_heads, int head_dim, int window = 0) {
  Bench bench(state);
  const int count = state.range(0);
  const int queries = state.range(1);
  const int keys = state.range(2);
  const int64_t bytes = int64_t{4} * count * keys * kv_heads * head_dim;
  const int layers = CopiesBeyondCache(bytes);
  const Matrix k = bench.Noise(layers * count * keys, kv_heads * head_dim);
  const Matrix v = bench.Noise(k.rows, k.cols);

  std::vector<AttentionSequence> sequences(count);
  for (int i = 0; i < count; ++i) {
    sequences[i] = {i * queries, queries, keys, i * keys / kBlockSize};
  }
  const std::vector<int32_t> block_table = bench.BlockTable(count * keys);
  AttentionArgs args{
      .q = bench.Noise(count * queries, heads * head_dim),
      .head_dim = head_dim,
      .scale = 0.1f,
      .batch = {sequences.data(), count, block_table.data(), kBlockSize, queries, keys},
      .out = bench.Noise(count * queries, heads * head_dim),
      .window = window};
  int turn = 0;
  for (auto _ : state) {
    const int first = turn++ % layers * count * keys;
    args.k = k.Rows(first, count * keys);
    args.v = v.Rows(first, count * keys);
    bench->ops().Attention(args);
  }
  double seen = 0;
  for (int position = keys - queries; position < keys; ++position) {
    seen += position + 1 - args.FirstKey(position);
  }
  bench.Report(4.0 * count * (keys - args.FirstKey(keys - queries)) * kv_heads * head_dim,
               4 * count * seen * heads * head_dim);
}

// Sequences whose heads share a key, with the arguments of Attention.
struct SharedKeys {
  SharedKeys(Bench& bench, const benchmark::State& state, int dim)
      : length(state.range(2)),
        rows(state.range(0) * length),
        cache(bench.Noise(CopiesBeyondCache(int64_t{2} * rows * dim) * rows, dim)),
        block_table(bench.BlockTable(rows)) {
    for (int first = 0; first < rows; first += length) {
      for (int position = length - state.range(1); position < length; ++position) {
        positions.push_back(position);
        first_blocks.push_back(first / kBlockSize);
      }
    }
  }

  int tokens() const { return static_cast<int>(positions.size()); }
  Places places() const { return {positions.data(), first_blocks.data(), kBlockSize, length}; }
  PagedRows NextLayer() {
    return {cache.Rows(turn++ * rows % cache.rows, rows), block_table.data()};
  }

  int length;
  int rows;
  Matrix cache;
  std::vector<int32_t> block_table, positions, first_blocks;
  int64_t turn = 0;
};

// A `top_k` of 0 takes every key. Others are spread evenly over those that a query sees.
void SparseAttention(benchmark::State& state, int heads, int key_dim, int top_k) {
  constexpr int kValueDim = 512;
  Bench bench(state);
  SharedKeys keys(bench, state, key_dim);
  std::vector<int32_t> selected;
  double seen = 0;
  for (const int position : keys.positions) {
    for (int i = 0; i < top_k; ++i) selected.push_back(std::max(i, i * (position + 1) / top_k));
    seen += top_k > 0 ? std::min(top_k, position + 1) : position + 1;
  }
  SparseAttentionArgs args{.q = bench.Noise(keys.tokens(), heads * key_dim),
                           .key_dim = key_dim,
                           .value_dim = kValueDim,
                           .scale = 0.05f,
                           .places = keys.places(),
                           .selected = top_k > 0 ? selected.data() : nullptr,
                           .top_k = top_k,
                           .out = bench.Noise(keys.tokens(), heads * kValueDim)};
  for (auto _ : state) {
    args.distant = keys.NextLayer();
    bench->ops().SparseAttention(args);
  }
  bench.Report(0, 2 * seen * heads * (key_dim + kValueDim));
}

void Select(benchmark::State& state, int heads, int top_k) {
  constexpr int kDim = 128;
  Bench bench(state);
  SharedKeys keys(bench, state, kDim);
  const Matrix q = bench.Noise(keys.tokens(), heads * kDim);
  const Matrix weights = bench.Noise(keys.tokens(), heads);
  std::vector<int32_t> selected(keys.tokens() * top_k);
  for (auto _ : state) {
    bench->ops().Select({q, weights, keys.NextLayer(), keys.places(), top_k, selected.data()});
  }
  const double seen = std::accumulate(keys.positions.begin(), keys.positions.end(), 0.0);
  bench.Report(0, 2 * (seen + keys.tokens()) * heads * kDim);
}

// The norms, rotations and residual additions of a layer.
void Rowwise(benchmark::State& state, const Model& model) {
  Bench bench(state);
  const int tokens = state.range(0);
  const Matrix x = bench.Noise(tokens, model.hidden);
  const Matrix normed = bench.Noise(tokens, model.hidden);
  const Matrix qk = bench.Noise(tokens, (model.heads + model.kv_heads) * model.head_dim);
  const Matrix rotated = bench.Noise(tokens, qk.cols);
  const float* floats = bench.Floats(tokens * model.hidden);
  std::vector<int32_t> positions(tokens);
  std::iota(positions.begin(), positions.end(), 0);
  for (auto _ : state) {
    for (int half = 0; half < 2; ++half) {
      bench->ops().RmsNorm({.x = x, .weight = floats, .width = model.hidden, .out = normed});
      bench->ops().Add({.x = x, .delta = normed, .multiplier = 1e-3f});
    }
    bench->ops().RmsNorm({.x = qk, .weight = floats, .width = model.head_dim, .out = rotated});
    bench->ops().Rope(
        {rotated, model.head_dim, model.head_dim, positions.data(), floats, true, rotated});
  }
}

// A sampled token and its log-prob, from logits so flat that top-p keeps a third of the vocabulary.
void Sample(benchmark::State& state, SamplingRow settings) {
  Bench bench(state);
  const int count = state.range(0);
  const Matrix logits = bench.Noise(count, kQwen.vocabulary, kBf16, 2);
  std::vector<SamplingRow> rows(count, settings);
  std::vector<int32_t> tokens(count);
  std::vector<float> temperatures(count, 1), log_probs(count);
  for (auto _ : state) {
    for (SamplingRow& row : rows) row.random = uint64_t{bench.random()()} << 32;
    bench->ops().Sample({logits, rows.data(), tokens.data()});
    bench->ops().LogProbs({logits, temperatures.data(), tokens.data(), log_probs.data()});
  }
}

void WriteWeight(benchmark::State& state) {
  Bench bench(state);
  const Matrix host = bench.Noise(kQwen.expert_width, kQwen.hidden);
  const int64_t bytes = int64_t{2} * host.rows * host.cols;
  const Weight weight = bench.Weights(CopiesBeyondCache(bytes), host.rows, host.cols);
  int turn = 0;
  for (auto _ : state) bench->packer().WriteWeight(weight, turn++ % weight.groups, 0, host);
  bench.Report(bytes, 0);
}

void FewBatches(Benchmark* bench) { Timed(bench->Arg(1)->Arg(32)); }
void SomeBatches(Benchmark* bench) { FewBatches(bench->Arg(512)); }
void AllBatches(Benchmark* bench) {
  for (const int rows : {1, 2, 4, 8, 16, 32, 512}) bench->Arg(rows);
  Timed(bench);
}
// A step that verifies a few draft tokens.
void Drafts(Benchmark* bench) { Timed(bench->DenseRange(1, 9)); }
void DraftContexts(Benchmark* bench) {
  for (const int queries : {1, 2, 5, 9}) bench->Args({1, queries, 384});
  Timed(bench);
}
void Contexts(Benchmark* bench) {
  Timed(bench->Args({1, 512, 512})->Args({1, 512, 8192})->Args({1, 1, 8192})->Args({32, 1, 256}));
}
void LongContexts(Benchmark* bench) {
  Timed(bench->Args({1, 128, 8192})->Args({1, 1, 8192})->Args({32, 1, 4096}));
}

BENCHMARK_CAPTURE(Dense, qwen_qkv, 5120, 2048, true)->Apply(AllBatches);
BENCHMARK_CAPTURE(Dense, qwen_output, 2048, 4096, true)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Dense, qwen_qkv_plain, 5120, 2048, false)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Dense, granite_qkv, 2048, 1024, true)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Dense, granite_head, kGranite.vocabulary, 1024, true)->Apply(FewBatches);
BENCHMARK_CAPTURE(Dense, qwen3_5_linear, 12352, 2048, true)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Dense, smollm_head, 49152, 576, true)->Apply(Drafts);
BENCHMARK_CAPTURE(DenseLayer, smollm, 576, 960, 1536)->Apply(Drafts);
BENCHMARK_CAPTURE(Blocks, glm_keys, 64, 512, 192)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Blocks, glm_values, 64, 256, 512)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Blocks, v4_output, 8, 1024, 4096)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Experts, qwen, kQwen, {})->Apply(SomeBatches);
BENCHMARK_CAPTURE(Experts, qwen_fp8, kQwen, kFp8Blocks)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Experts, qwen_fp8_channels, kQwen, kFp8Channels)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Experts, qwen_mxfp4, kQwen, kMxfp4)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Experts, granite, kGranite, {})->Apply(SomeBatches);
BENCHMARK_CAPTURE(Experts, qwen3_5, kQwen35, {})->Apply(SomeBatches);
BENCHMARK_CAPTURE(Experts, gpt_oss_mxfp4, kGptOss, kMxfp4)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Router, qwen3_5, kQwen35)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Attention, qwen, 32, 4, 128)->Apply(Contexts);
BENCHMARK_CAPTURE(Attention, granite, 16, 8, 64)->Apply(Contexts);
BENCHMARK_CAPTURE(Attention, qwen3_5, 16, 2, 256)->Apply(Contexts);
BENCHMARK_CAPTURE(Attention, gpt_oss, 64, 8, 64)->Apply(Contexts);
BENCHMARK_CAPTURE(Attention, gpt_oss_sliding, 64, 8, 64, 128)->Apply(Contexts);
BENCHMARK_CAPTURE(Attention, group_1, 8, 8, 128)->Apply(Contexts);
BENCHMARK_CAPTURE(Attention, group_3, 9, 3, 64)->Apply(Contexts);
BENCHMARK_CAPTURE(Attention, smollm, 9, 3, 64)->Apply(DraftContexts);
BENCHMARK_CAPTURE(Attention, group_12, 24, 2, 128)->Apply(Contexts);
BENCHMARK_CAPTURE(SparseAttention, v3, 128, 576, 0)->Apply(LongContexts);
BENCHMARK_CAPTURE(SparseAttention, glm, 64, 576, 2048)->Apply(LongContexts);
BENCHMARK_CAPTURE(SparseAttention, v4, 64, 512, 640)->Apply(LongContexts);
BENCHMARK_CAPTURE(Select, glm, 32, 2048)->Apply(LongContexts);
BENCHMARK_CAPTURE(Select, v4, 64, 512)->Apply(LongContexts);
BENCHMARK_CAPTURE(Rowwise, qwen, kQwen)->Apply(SomeBatches);
BENCHMARK_CAPTURE(Sample, greedy, {.temperature = 0})->Apply(FewBatches);
BENCHMARK_CAPTURE(Sample, plain, {})->Apply(FewBatches);
BENCHMARK_CAPTURE(Sample, top_k, {.top_k = 50})->Apply(FewBatches);
BENCHMARK_CAPTURE(Sample, top_p, {.top_p = 0.95f})->Apply(FewBatches);
BENCHMARK(WriteWeight)->Apply(Timed);

}  // namespace
}  // namespace lockstep

BENCHMARK_MAIN();
