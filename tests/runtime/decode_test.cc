// What the engine does for a device that works beside the host: graphs, and overlap scheduling.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/runtime/traffic.h"

namespace lockstep {
namespace {

using testing::ElementsAre;

TEST(OverlapScheduling, ChangesNoBitUnderRandomLoad) {
  int overlapped_steps = 0;
  int64_t failures = 0;
  for (uint32_t seed = 0; seed < 60 && !HasFailure(); ++seed) {
    const int block = 1 + static_cast<int>(seed % 5);
    const ModelOptions options{.max_num_seqs = 1 + static_cast<int>(seed % 13),
                               .max_num_batched_tokens = seed % 2 == 0 ? 11 : 64,
                               .block_size = block,
                               .num_kv_blocks = (seed % 3 == 0 ? 60 : 400) / block,
                               .state_snapshots = seed % 4 * 5};
    const ModelSpec spec = seed < 40 ? SpecOf(kTinyConfig) : RecurrentSpec();
    const std::vector<GenerateRequest> requests = Traffic(seed, 25, 40);
    const std::vector<Outcome> plain = Serve(FlakyBackend(nullptr), {}, requests, spec);
    EXPECT_EQ(Serve(FlakyBackend(&overlapped_steps), options, requests, spec), plain) << seed;
    failures += std::ranges::count(plain, Outcome());
  }
  EXPECT_GT(overlapped_steps, 1000);
  EXPECT_GT(failures, 20);
}

TEST(Graphs, GiveTheReferencesBitsAsTheBatchShrinks) {
  const std::vector<GenerateRequest> requests = Traffic(1, 12, 14);
  const ModelOptions options{.max_num_seqs = 11, .block_size = 4};
  emulator::Trace trace;
  EXPECT_EQ(Serve(Emulated(trace), options, requests),
            Serve(std::make_unique<ReferenceBackend>(Arithmetic::kHopper), options, requests));
  // One of each is the tuner's.
  EXPECT_GT(trace.graphs.size(), 3);
  EXPECT_GT(trace.replays, 3);
  EXPECT_TRUE(trace.kernels.contains("Feed"));
}

TEST(HybridModel, KeepsItsBitsUnderAnyBatchingAndOnTheGpu) {
  const ModelSpec spec = HybridSpec();
  const auto reference = [] { return std::make_unique<ReferenceBackend>(Arithmetic::kHopper); };
  std::vector<GenerateRequest> requests = Traffic(3, 8, 20);
  for (GenerateRequest& request : requests) request.prompt.resize(request.prompt.size() * 4, 3);
  const std::vector<Outcome> alone = Serve(reference(), {.max_num_seqs = 1}, requests, spec);
  EXPECT_EQ(std::ranges::count(alone, Outcome()), 0);
  for (const int block : {1, 3, 4}) {
    const ModelOptions options{.max_num_seqs = 5,
                               .max_num_batched_tokens = 7,
                               .block_size = block,
                               .num_kv_blocks = 72 / block};
    EXPECT_EQ(Serve(reference(), options, requests, spec), alone) << block;
  }
  emulator::Trace trace;
  EXPECT_EQ(Serve(Emulated(trace), {.block_size = 4, .autotune = false}, requests, spec), alone);
  EXPECT_GT(trace.replays, 3);
}

TEST(Graphs, WithoutRoomForThemTheKernelsAreLaunchedOneByOne) {
  const std::vector<GenerateRequest> requests = Traffic(2, 3, 9);
  EXPECT_EQ(Serve(cuda::MakeBackend(emulator::MakeDevice({.room_for_graphs = false})).value(), {},
                  requests),
            Serve(std::make_unique<ReferenceBackend>(Arithmetic::kHopper), {}, requests));
}

TEST(Graphs, ADecodeStepIsOneOfThemAndFiveLaunches) {
  const auto run = [](int tokens, std::initializer_list<int> batch) {
    std::vector<GenerateRequest> requests;
    for (const int n : batch) {
      requests.push_back({.prompt = {1, 2}, .sampling = {.max_tokens = tokens++, .n = n}});
    }
    emulator::Trace trace;
    Serve(Emulated(trace), {}, requests);
    return trace;
  };
  // The embedding, a norm, and eight kernels a layer. Ten rows and nine share a graph.
  const emulator::Trace shorter = run(5, {1, 9}), longer = run(6, {1, 9});
  EXPECT_THAT(shorter.graphs, ElementsAre(testing::_ /* the tuner's */, 2 + 2 * 8));
  EXPECT_EQ(longer.replays - shorter.replays, 1);
  EXPECT_EQ(longer.launches - shorter.launches, 5);
}

TEST(Tuning, LeavesTheKvCacheItsSizeThoughATrainerTookMemoryDuringTheLoad) {
  const auto blocks_with = [](size_t taken) {
    emulator::Options small;
    small.gpu.memory = 64 << 20;
    std::unique_ptr<Backend> backend = cuda::MakeBackend(emulator::MakeDevice(small)).value();
    Device& gpu = backend->device();
    Buffer trainer;
    const ModelOptions options{
        .max_num_seqs = 4096, .max_num_batched_tokens = 16, .gpu_memory_utilization = 0.25};
    const auto model =
        DummyModel(std::move(backend), options, SpecOf(kTinyConfig), [&](int64_t, int64_t) {
          if (trainer == nullptr) trainer = gpu.Allocate(taken).value();
        });
    trainer.reset();
    return model->model().scheduling.blocks;
  };
  EXPECT_EQ(blocks_with(32 << 20), blocks_with(1));
}

// The kernels of a decode on an H100, for each size up to 256 rows. The graphs are recorded and
// never run, so the weights are never touched.
std::vector<int> KernelsOfEachGraph(const ModelSpec& spec) {
  emulator::Trace trace;
  const auto backend =
      cuda::MakeBackend(
          emulator::MakeDevice({.gpu = {"H100", 9, 0, 132, size_t{80} << 30}, .trace = &trace}))
          .value();
  Device& gpu = backend->device();
  const RoundingPlan rounding = ResolveRounding(spec, {.moe_gate_fp32 = true, .rope_fp32 = true});
  Decoder decoder(spec, rounding, {});
  Declaration declared;
  const Arena memory =
      Arena::Make(gpu, "the model", [&](Arena& arena) {
        Arena scratch(arena.Bytes(1 << 28));
        declared = decoder.Declare(backend->packer(), {256, 1, 1}, {arena, arena, scratch});
      }).value();
  const KvCache cache = KvCache::Make(gpu, declared.cache, {.block_size = 16, .blocks = 1}).value();

  const Gqa& gqa = *spec.First<Gqa>();
  const std::vector<int32_t> blocks = {0};
  std::vector<AttentionSequence> sequences;
  DeviceBatch batch{.block_size = 16, .max_queries = 1, .max_keys = spec.max_positions};
  batch.groups.resize(declared.cache.groups.size());
  for (int rows = 1; rows <= 256; ++rows) {
    sequences.push_back({rows - 1, 1, 1, 0});
    batch.token_ids.size = batch.sequences.size = rows;
    for (DeviceBatch::Group& group : batch.groups) group.recurrences.size = rows;
    batch.attention_plan =
        gpu.PlanAttention({sequences, blocks, 16, gqa.heads, gqa.kv_heads, gqa.head_dim});
    gpu.Record([&] { decoder.Run({backend->ops(), batch, cache}); });
  }
  EXPECT_EQ(backend->device().Synchronize(), absl::OkStatus());
  return trace.graphs;
}

TEST(Graphs, OfQwen3_30B_A3BOnAnH100HaveEightKernelsALayerAtEverySize) {
  EXPECT_EQ(KernelsOfEachGraph(ReadModelSpec(LOCKSTEP_QWEN3_FOLDER).value()),
            std::vector(256, 2 + 48 * 8));
}

TEST(Graphs, OfGptOss20bHaveEightKernelsALayerToo) {
  constexpr const char* kConfig = R"({
    "model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "num_hidden_layers": 24,
    "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
    "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 150000}})";
  EXPECT_EQ(KernelsOfEachGraph(SpecOf(kConfig)), std::vector(256, 2 + 24 * 8));
}

TEST(Graphs, OfQwen3_5_35B_A3BHaveThirteenKernelsALinearLayerAndTwelveAFullOne) {
  constexpr const char* kConfig = R"({
    "model_type": "qwen3_5_moe_text", "vocab_size": 248320, "hidden_size": 2048,
    "num_hidden_layers": 40, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "num_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})";
  EXPECT_EQ(KernelsOfEachGraph(SpecOf(kConfig)), std::vector(256, 2 + 30 * 13 + 10 * 12));
}

TEST(SharedPrompts, EightSamplesOf2048TokensReadUnderAQuarterOfTheirKeysAndValues) {
  constexpr int kSamples = 8, kPrompt = 2048, kHeadDim = 16;
  // Eight query heads to a KV head, as in Qwen3-30B-A3B.
  constexpr const char* kConfig = R"({
    "model_type": "qwen3", "vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1,
    "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 16,
    "max_position_embeddings": 2100})";
  const auto bytes_until = [&](int tokens) {
    const std::vector<GenerateRequest> requests = {
        {.prompt = std::vector<int32_t>(kPrompt, 7),
         .sampling = {.max_tokens = tokens, .seed = 1, .n = kSamples}}};
    emulator::Trace trace;
    // They keep a GPU this small as busy as 16 such groups keep an H100.
    emulator::Options small{.trace = &trace};
    small.gpu.multiprocessors = 2;
    const std::vector<Outcome> outcomes =
        Serve(cuda::MakeBackend(emulator::MakeDevice(small)).value(), {.autotune = false}, requests,
              SpecOf(kConfig));
    EXPECT_EQ(outcomes[0].size(), kSamples);
    return trace.copied_bytes["DecodeAttention"];
  };
  // The queries and the merged spans count too. Each sample by itself would read all of its keys
  // and values.
  const int64_t step_bytes = bytes_until(2) - bytes_until(1);
  const int64_t unshared = int64_t{kSamples} * (kPrompt + 1) * 2 * kHeadDim * sizeof(Bf16);
  EXPECT_GT(step_bytes, unshared / kSamples);
  EXPECT_LE(step_bytes, unshared / 4);
  RecordProperty("share", std::to_string(static_cast<double>(step_bytes) / unshared));
}

}  // namespace
}  // namespace lockstep
