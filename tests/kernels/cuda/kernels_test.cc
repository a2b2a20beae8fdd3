// The real kernels on the emulator: every path, and what happens when a kernel loses a barrier or a
// wait.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "kernels/check/self_check.h"
#include "kernels/cuda/device_backend.h"
#include "kernels/cuda/shape_limits.h"
#include "kernels/reference/reference.h"
#include "tests/cuda_emulator/emulator.h"
#include "tests/kernels/cuda/path_cases.h"

namespace lockstep::check {
namespace {

using emulator::CopyTiming;
using emulator::Options;
using emulator::Order;
using emulator::Site;
using emulator::Trace;
using testing::Contains;

Outputs Expected(const OpCase& op) {
  ReferenceBackend reference(Arithmetic::kHopper);
  return Run(reference, op).value();
}

Outputs Emulate(const OpCase& op, const Options& options) {
  const auto backend = cuda::MakeBackend(emulator::MakeDevice(options)).value();
  absl::StatusOr<Outputs> outputs = Run(*backend, op);
  EXPECT_EQ(outputs.status(), absl::OkStatus()) << op.name;
  return std::move(outputs).value_or(Outputs{});
}

std::vector<Options> Schedules(int multiprocessors) {
  std::vector<Options> schedules = {{.order = Order::kForward, .copies = CopyTiming::kLate},
                                    {.order = Order::kBackward, .copies = CopyTiming::kEager},
                                    {.order = Order::kRandom, .seed = 7}};
  for (Options& options : schedules) options.gpu.multiprocessors = multiprocessors;
  return schedules;
}

TEST(CudaKernels, EveryTileAndPathEqualsTheReferenceUnderEverySchedule) {
  for (const Path& path : SmallPaths()) {
    for (const OpCase& op : path.cases) {
      EXPECT_TRUE(Accepts(cuda::AcceptedShapes(), op)) << op.name << " would not run on a GPU";
      const Outputs expected = Expected(op);
      for (Options options : Schedules(path.multiprocessors)) {
        Trace trace;
        options.trace = &trace;
        EXPECT_EQ(CheckEqual(op, Emulate(op, options), expected), absl::OkStatus());
        EXPECT_THAT(trace.kernels, Contains(path.kernel)) << op.name;
      }
    }
  }
}

TEST(CudaKernels, TheSelfCheckReachesEveryTileOnAGpuAsLargeAsAnH100) {
  Trace trace;
  Options options{.trace = &trace};
  options.gpu.multiprocessors = 132;
  ASSERT_EQ(SelfCheck(*cuda::MakeBackend(emulator::MakeDevice(options)).value()).status(),
            absl::OkStatus());
  for (const Path& path : SmallPaths()) EXPECT_THAT(trace.kernels, Contains(path.kernel));
}

TEST(CudaKernels, WgmmaTakesEveryHeightOfTileAndLeavesItsQueueEmpty) {
  GemmSpec spec{.outputs = 256, .inputs = 64};
  for (int rows = 16; rows <= 192; rows += 16) spec.group_rows.push_back(rows - rows / 16 % 3);
  const OpCase op = MatMulCase(spec, DType::kBf16);
  Trace trace;
  const auto backend = cuda::MakeBackend(emulator::MakeDevice({.trace = &trace})).value();
  for (const OpCase& each : {op, MatMulCase({{17}, 1300, 64}, DType::kF32)}) {
    EXPECT_EQ(CheckEqual(each, check::Run(*backend, each).value(), Expected(each)),
              absl::OkStatus());
  }
  EXPECT_THAT(trace.kernels, testing::ElementsAre("GemmBf16/192x256"));
}

TEST(CudaKernels, WgmmasEpilogueHasTheReferencesSwiGluForEveryGate) {
  const OpCase op = EveryGateCase(/*plain=*/false);
  Trace trace;
  EXPECT_EQ(CheckEqual(op, Emulate(op, {.trace = &trace}), Expected(op)), absl::OkStatus());
  EXPECT_THAT(trace.kernels, Contains("GemmBf16/192x256"));
}

TEST(CudaKernels, OnlySm90aCodeOnHopperTakesWgmma) {
  const OpCase op = MatMulCase({{70}, 256, 64}, DType::kF32);
  for (const auto& [major, sm90a] : {std::pair{9, false}, {8, true}, {10, true}}) {
    Trace trace;
    Options options{.built_for_sm90a = sm90a, .trace = &trace};
    options.gpu.major = major;
    options.gpu.multiprocessors = 1;
    Emulate(op, options);
    EXPECT_THAT(trace.kernels, testing::ElementsAre("GemmBf16/128x128"));
  }
}

// Returns what ran on the first of the GPUs and on the last.
std::pair<Trace, Trace> ExpectEqualOnGpusOf(const std::vector<size_t>& mebibytes, const OpCase& op,
                                            int multiprocessors = 4) {
  const Outputs expected = Expected(op);
  std::vector<Trace> traces(mebibytes.size());
  for (size_t i = 0; i < traces.size(); ++i) {
    Options options{.trace = &traces[i]};
    options.gpu.memory = mebibytes[i] << 20;
    options.gpu.multiprocessors = multiprocessors;
    EXPECT_EQ(CheckEqual(op, Emulate(op, options), expected), absl::OkStatus()) << mebibytes[i];
  }
  return {traces.front(), traces.back()};
}

TEST(CudaKernels, DecodesGiveTheSameBitsHoweverManyOfTheirSpansFitTheWorkspace) {
  const OpCase op = AttentionCase(
      {{{1, 600}, {1, 30}, {1, 2100}, {1, 520}}, 12, 1, 64, 16, DType::kBf16, 1, {0, 20, 0, 512}});
  // A slot is 6,240 bytes, and these make room for none, 2, 4, 7 and all 9.
  const auto [none, all] = ExpectEqualOnGpusOf({3, 7, 13, 22, 28}, op, /*multiprocessors=*/1);
  // Only spans that have slots can be shared.
  EXPECT_LT(all.copied_bytes.at("DecodeAttention"), none.copied_bytes.at("DecodeAttention"));
}

TEST(CudaKernels, WithoutAPlanEachDecodeReadsAllOfItsKeysAndValues) {
  AttentionSpec spec{{{1, 513}, {1, 513}}, 8, 1, 16, 16};
  spec.common_keys = {0, 512};
  spec.planned = false;
  Trace trace;
  Emulate(AttentionCase(spec), {.trace = &trace});
  EXPECT_EQ(trace.copied_bytes.at("AttentionBf16"), 2 * (8 + 2 * 513) * 16 * sizeof(Bf16));
}

TEST(CudaKernels, AWindowedDecodeReadsOnlyItsQueriesAndItsWindow) {
  const AttentionSpec spec{.sequences = {{1, 5000}, {1, 131}},
                           .heads = 8,
                           .kv_heads = 1,
                           .head_dim = 64,
                           .block_size = 16,
                           .planned = false,
                           .window = 128};
  Trace trace;
  Emulate(AttentionCase(spec), {.trace = &trace});
  EXPECT_EQ(trace.launches, 1);
  EXPECT_EQ(trace.copied_bytes.at("WindowAttention/64"), 2 * (8 + 2 * 128) * 64 * sizeof(Bf16));
}

TEST(CudaKernels, AWindowedPrefillReadsOnlyWhatEachTileOfRowsSees) {
  const AttentionSpec spec{.sequences = {{128, 5000}},
                           .heads = 1,
                           .kv_heads = 1,
                           .head_dim = 16,
                           .block_size = 16,
                           .planned = false,
                           .window = 20};
  Trace trace;
  Emulate(AttentionCase(spec), {.trace = &trace});
  EXPECT_EQ(trace.launches, 1);
  EXPECT_EQ(trace.copied_bytes.at("AttentionBf16"), 2 * (64 + 2 * (64 + 19)) * 16 * sizeof(Bf16));
}

TEST(CudaKernels, WideHeadsGiveTheSameBitsInTheSmallestWorkspace) {
  // The first two have the totals of one prefill block, and room for 0 and 3 of the decodes' 8
  // spans.
  const OpCase op = AttentionCase({{{1, 1030}, {12, 20}, {1, 1030}, {1, 513}},
                                   12,
                                   1,
                                   144,
                                   16,
                                   DType::kBf16,
                                   1,
                                   {0, 0, 0, 512}});
  const auto [small, large] = ExpectEqualOnGpusOf({8, 32, 1024}, op, /*multiprocessors=*/1);
  EXPECT_LT(large.copied_bytes.at("DecodeAttention/wide"),
            small.copied_bytes.at("DecodeAttention/wide"));
}

TEST(CudaKernels, ARecurrenceTakesALaunchForEachWaveAndDecodesHaveTheirOwn) {
  using enum RecurrentLayout::Start;
  const auto launches = [](const RecurrentLayout& layout) {
    Trace trace;
    Emulate(DeltaRuleCase({layout, 1, 1, 16, 16}), {.trace = &trace});
    return trace.launches;
  };
  EXPECT_EQ(launches({{{1, kInPlace}, {1, kNew}, {1, kPadding}}}), 1);
  EXPECT_EQ(launches({{{9, kInPlace}}}), 1);
  EXPECT_EQ(launches({{{9, kInPlace}, {1, kNew}}}), 2);
  EXPECT_EQ(launches({{{9, kNew}, {1, kPrevious}, {1, kInPlace}}}), 3);
}

TEST(CudaKernels, RandomRecurrentBatchesGiveTheReferencesBits) {
  using Start = RecurrentLayout::Start;
  std::mt19937 random(2);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  for (int round = 0; round < 30; ++round) {
    RecurrentLayout layout{.every = 1 + below(30)};
    for (int count = 1 + below(5); count > 0; --count) {
      const bool may_fork =
          !layout.sequences.empty() && layout.sequences.back().start != Start::kPadding;
      const auto start = static_cast<Start>(below(5));
      layout.sequences.push_back(
          {below(3) == 0 ? 1 : 1 + below(50),
           start == Start::kPrevious && !may_fork ? Start::kInPlace : start});
    }
    const Options options{.seed = random()};
    for (const OpCase& op : {CausalConvCase(layout, 16, 2 + below(kMaxConvTaps - 1), DType::kBf16),
                             DeltaRuleCase({layout, 1, 1, 16 + 16 * below(8), 16})}) {
      EXPECT_EQ(CheckEqual(op, Emulate(op, options), Expected(op)), absl::OkStatus());
    }
  }
}

TEST(CudaKernels, RandomWindowsGiveTheReferencesBits) {
  std::mt19937 random(3);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  for (int round = 0; round < 30; ++round) {
    AttentionSpec spec{.heads = 1 + below(5),
                       .kv_heads = 1,
                       .head_dim = round % 6 == 0 ? 144 : 16,
                       .block_size = 1 + below(70),
                       .planned = false,
                       .window = 1 + below(140),
                       .sinks = below(2) == 0};
    for (int count = 1 + below(3); count > 0; --count) {
      const int queries = below(2) == 0 ? 1 : 1 + below(40);
      spec.sequences.push_back(
          {queries, queries + (below(3) == 0 ? 0 : kKeySpan - 50) + below(200)});
    }
    const Options options{.seed = random(), .copies = static_cast<CopyTiming>(below(2))};
    const OpCase op = AttentionCase(spec);
    EXPECT_EQ(CheckEqual(op, Emulate(op, options), Expected(op)), absl::OkStatus());
  }
}

TEST(CudaKernels, RandomTreesOfSharedPrefixesGiveTheReferencesBits) {
  std::mt19937 random(1);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  for (int round = 0; round < 20; ++round) {
    AttentionSpec spec{{}, 1 + below(18), 1, 16, 1 + below(70)};
    for (int count = 2 + below(9), keys = 0; count > 0; --count) {
      const int common = std::max(keys - 1 - (below(3) == 0 ? below(600) : below(20)), 0);
      keys = common + 1 + (common == 0 ? below(1100) : below(90));
      spec.sequences.push_back({1, keys});
      spec.common_keys.push_back(common);
    }
    spec.spoilt_sequence = below(static_cast<int>(spec.sequences.size()));
    Options options{.seed = random(), .copies = static_cast<CopyTiming>(below(2))};
    options.gpu.multiprocessors = round % 4 == 0 ? 132 : 1;
    const OpCase op = AttentionCase(spec);
    EXPECT_EQ(CheckEqual(op, Emulate(op, options), Expected(op)), absl::OkStatus());
  }
}

TEST(CudaKernels, MoreDecodesThanAPlanHoldsTakeThePrefillKernel) {
  AttentionSpec spec{{}, 1, 1, 16, 1};
  spec.sequences.assign(500, {1, 2});
  const auto [small, large] = ExpectEqualOnGpusOf({3, 1024}, AttentionCase(spec));
  EXPECT_THAT(small.kernels, testing::ElementsAre("AttentionBf16"));
  EXPECT_THAT(large.kernels, testing::ElementsAre("DecodeAttention"));
}

TEST(CudaKernels, SparseQueriesGiveTheSameBitsHoweverManyOfTheirSpansFitTheWorkspace) {
  const OpCase op = SparseAttentionCase(
      {{{{1, 600}, {1, 30}, {1, 1100}, {1, 520}}, 16}, 16, 96, 96, 1, 0, 0, /*sinks=*/true});
  // A slot is 6,272 bytes, and these make room for none, 2, 5, 7 and all 8.
  const auto [none, all] = ExpectEqualOnGpusOf({3, 7, 16, 22, 25}, op);
  EXPECT_THAT(none.kernels, testing::Not(Contains("MergeSparseSpans")));
  EXPECT_THAT(all.kernels, Contains("MergeSparseSpans"));
}

// A GPU whose workspace holds 2,048 scores.
Options SmallGpu(Trace& trace) {
  Options options{.trace = &trace};
  options.gpu.memory = 4 << 20;
  return options;
}

TEST(CudaKernels, SelectTakesItsQueriesInGroupsThatFitTheWorkspace) {
  for (const auto& [max_length, groups] : {std::pair{400, 2}, {1000, 4}, {1 << 20, 7}}) {
    const OpCase op = SelectCase({{{{5, 300}, {2, 9}}, 16, max_length}, 8, 16, 1, 20});
    Trace trace;
    EXPECT_EQ(CheckEqual(op, Emulate(op, SmallGpu(trace)), Expected(op)), absl::OkStatus());
    EXPECT_EQ(trace.launches, 2 * groups);
  }
}

TEST(CudaKernels, AQueryWithMoreEntriesThanTheWorkspaceHoldsIsAFault) {
  Trace trace;
  const auto backend = cuda::MakeBackend(emulator::MakeDevice(SmallGpu(trace))).value();
  const OpCase op = SelectCase({{{{1, 2049}}, 16}, 8, 16, 1, 20});
  EXPECT_THAT(check::Run(*backend, op).status().message(), testing::HasSubstr("trap"));
}

TEST(CudaKernels, ABlockDiagonalGemmIsOneLaunch) {
  Trace trace;
  Emulate(BlockMatMulCase({2, 64, 32, 32, 16, 16}), {.trace = &trace});
  EXPECT_EQ(trace.launches, 1);
}

// Runs the case without each of its barriers and waits in turn. Some schedule must then give a
// wrong result, which also shows that the kernel has none to spare.
//
// The emulator runs one block at a time, so it cannot miss a barrier that only another block relies
// on. `for_other_blocks` is the place of such a one among the barriers, in the source's order.
void ExpectEachIsMissed(const OpCase& op, size_t barriers, size_t copy_waits,
                        std::optional<int> for_other_blocks = {}, int multiprocessors = 1,
                        size_t hopper_waits = 0) {
  const Outputs expected = Expected(op);
  const std::vector<Options> schedules = Schedules(multiprocessors);
  Trace trace;
  for (Options options : schedules) {
    options.trace = &trace;
    ASSERT_EQ(CheckEqual(op, Emulate(op, options), expected), absl::OkStatus());
  }
  EXPECT_EQ(trace.barriers.size(), barriers);
  EXPECT_EQ(trace.copy_waits.size(), copy_waits);
  EXPECT_EQ(trace.hopper_waits.size(), hopper_waits);

  if (for_other_blocks) trace.barriers.erase(std::next(trace.barriers.begin(), *for_other_blocks));
  trace.barriers.merge(trace.copy_waits);
  trace.barriers.merge(trace.hopper_waits);
  for (const Site& site : trace.barriers) {
    const auto spoils = [&](Options options) {
      options.dropped = site;
      return !CheckEqual(op, Emulate(op, options), expected).ok();
    };
    // In a process of its own, since a poisoned index ends in a stray load.
    EXPECT_DEATH(std::_Exit(std::ranges::any_of(schedules, spoils) ? 1 : 0), "")
        << site.file << ":" << site.line;
  }
}

TEST(RemovedBarrierOrWait, SpoilsTheTensorCoreGemm) {
  ExpectEachIsMissed(MatMulCase({{40}, 64, 336}, DType::kF32), /*barriers=*/3, /*copy_waits=*/2);
}

TEST(RemovedBarrierOrWait, SpoilsTheNarrowGemm) {
  ExpectEachIsMissed(MatMulCase({{9}, 32, 1296}, DType::kF32), /*barriers=*/2, /*copy_waits=*/1, {},
                     /*multiprocessors=*/132);
}

TEST(RemovedBarrierOrWait, SpoilsTheWgmmaGemm) {
  const OpCase op =
      GatedMatMulCase({.group_rows = {66, 2}, .outputs = 128, .inputs = 208, .gather = true});
  ExpectEachIsMissed(op, /*barriers=*/1, /*copy_waits=*/0, /*for_other_blocks=*/{},
                     /*multiprocessors=*/1, /*hopper_waits=*/14);
}

TEST(RemovedBarrierOrWait, SpoilsTheFp32Gemm) {
  ExpectEachIsMissed(MatMulCase({{20}, 64, 96, DType::kF32}, DType::kF32), /*barriers=*/2,
                     /*copy_waits=*/1);
}

TEST(RemovedBarrierOrWait, SpoilsAttention) {
  ExpectEachIsMissed(AttentionCase({{{70, 200}}, 4, 2, 64, 16}), /*barriers=*/3, /*copy_waits=*/1);
}

TEST(RemovedBarrierOrWait, SpoilsDecodeAttention) {
  // Blocks take several spans in turn, and go on after a merge.
  const AttentionSpec spec{{{1, 1600}, {1, 600}, {1, 1600}, {1, 5}}, 16, 2, 128, 16};
  ExpectEachIsMissed(AttentionCase(spec), /*barriers=*/7, /*copy_waits=*/3, /*for_other_blocks=*/1);
}

TEST(RemovedBarrierOrWait, SpoilsDecodeAttentionOnSharedKeys) {
  // Every item has two sequences, and blocks go on after a merge.
  AttentionSpec spec{
      {{1, 1730}, {1, 1740}, {1, 710}, {1, 715}, {1, 1730}, {1, 1740}}, 16, 1, 128, 16};
  spec.common_keys = {0, 1728, 0, 704, 0, 1728};
  ExpectEachIsMissed(AttentionCase(spec), /*barriers=*/5, /*copy_waits=*/2, /*for_other_blocks=*/1);
}

TEST(RemovedBarrierOrWait, SpoilsAttentionWithWideHeads) {
  ExpectEachIsMissed(AttentionCase({{{70, 140}, {32, 32}, {32, 32}}, 2, 1, 144, 16}),
                     /*barriers=*/3,
                     /*copy_waits=*/1);
}

TEST(RemovedBarrierOrWait, SpoilsAWindowedDecodeWithWideHeads) {
  const AttentionSpec spec{.sequences = {{1, 200}},
                           .heads = 2,
                           .kv_heads = 1,
                           .head_dim = 256,
                           .block_size = 16,
                           .planned = false,
                           .window = 100};
  ExpectEachIsMissed(AttentionCase(spec), /*barriers=*/4, /*copy_waits=*/3);
}

TEST(RemovedBarrierOrWait, SpoilsTheDeltaRule) {
  using enum RecurrentLayout::Start;
  ExpectEachIsMissed(DeltaRuleCase({{{{20, kNew}, {1, kStored}}}, 1, 1, 32, 64}), /*barriers=*/2,
                     /*copy_waits=*/0);
}

TEST(RemovedBarrierOrWait, SpoilsTheQuantisedGemm) {
  const GemmSpec spec{.group_rows = {40},
                      .outputs = 128,
                      .inputs = 512,
                      .quantization = {Encoding::kE4m3, 128, 128}};
  ExpectEachIsMissed(MatMulCase(spec, DType::kF32), /*barriers=*/3, /*copy_waits=*/1);
}

TEST(RemovedBarrierOrWait, SpoilsTheQuantisedWgmmaGemm) {
  const OpCase op = GatedMatMulCase({.group_rows = {66, 2},
                                     .outputs = 128,
                                     .inputs = 208,
                                     .gather = true,
                                     .quantization = {Encoding::kE4m3, 128, 128}});
  ExpectEachIsMissed(op, /*barriers=*/1, /*copy_waits=*/0, /*for_other_blocks=*/{},
                     /*multiprocessors=*/1, /*hopper_waits=*/13);
}

TEST(RemovedBarrierOrWait, SpoilsSparseAttention) {
  ExpectEachIsMissed(SparseAttentionCase({{{{1, 140}}, 16}, 16, 144, 128, 1}), /*barriers=*/3,
                     /*copy_waits=*/1);
}

TEST(RemovedBarrierOrWait, SpoilsPoolingAndHyperConnections) {
  ExpectEachIsMissed(PoolCase({{{{1, 8}}, 16}, 64, 4, /*overlap=*/true}), /*barriers=*/1,
                     /*copy_waits=*/0);
  ExpectEachIsMissed(ReadStreamsCase({2, 528}, {4, 2, 1e-6f}, /*gates_only=*/false), /*barriers=*/2,
                     /*copy_waits=*/0);
}

TEST(RemovedBarrierOrWait, SpoilsTheFusedKernels) {
  ExpectEachIsMissed(AddNormCase({2, 2064}, /*dense=*/true, /*top_k=*/3, 1), /*barriers=*/3,
                     /*copy_waits=*/0);
  ExpectEachIsMissed(RouterDispatchCase({70, 48}, 40, {Scoring::kSoftmax, 4}), /*barriers=*/6,
                     /*copy_waits=*/1);
}

TEST(RemovedBarrierOrWait, SpoilsTheSumsThatABlockShares) {
  ExpectEachIsMissed(LogProbsCase({4, 3000, DType::kF32}, /*top=*/5), /*barriers=*/3,
                     /*copy_waits=*/0);
  ExpectEachIsMissed(UntruncatedSampleCase({20, 6000}), /*barriers=*/6, /*copy_waits=*/0,
                     /*for_other_blocks=*/0,
                     /*multiprocessors=*/132);
}

}  // namespace
}  // namespace lockstep::check
