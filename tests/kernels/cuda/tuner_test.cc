// What the start-up tuner chooses, under a false clock and with stand-ins for cuBLASLt.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/str_join.h"
#include "kernels/cuda/device_backend.h"
#include "tests/cuda_emulator/emulator.h"

namespace lockstep {
namespace {

using emulator::OrderedDot;
using emulator::SplitKDot;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// Every kernel takes a second but these.
auto ClockWith(std::map<std::string, double, std::less<>> seconds) {
  return [seconds = std::move(seconds)](std::string_view kernel, const cuda::LaunchShape&) {
    const auto found = seconds.find(kernel);
    return found != seconds.end() ? found->second : 1;
  };
}

// A model with one dense GEMM, tuned for 8, 32 and 64 rows.
class TunedGemm {
 public:
  static constexpr int kMaxRows = 110, kOutputs = 128, kInputs = 128;

  struct Result {
    std::set<std::string> kernels;
    std::vector<int> library_rows;
    std::vector<uint16_t> bits;
  };

  explicit TunedGemm(emulator::Options options = {}, int outputs = kOutputs) {
    options.trace = &trace_;
    backend_ = cuda::MakeBackend(emulator::MakeDevice(options)).value();
    weight_ = Noise(outputs, kInputs);
    x_ = Noise(kMaxRows, kInputs).Group(0);
    out_ = Noise(kMaxRows, CeilDiv(outputs, 16) * 16).Group(0).Cols(0, outputs);
    bias_ = static_cast<const float*>(Noise(1, outputs, DType::kF32).data);
  }

  Backend& backend() { return *backend_; }
  const emulator::Trace& trace() const { return trace_; }

  void MakeItProjectQkv(int head_dim = 32) { head_dim_ = head_dim; }

  // Returns the log, or the error.
  std::string Tune(const std::string& fixed = "", bool measure = true) {
    const GemmShape shape = GemmShape::Of(GemmShape::Kind::kDense, weight_, /*gated=*/false);
    const auto log = backend_->device().Tune(
        {.gemms = {{shape, {{{weight_}}, /*plain=*/true, 1, 64, head_dim_, 1}}},
         .token_counts = {8, 32, 64},
         .measure = measure,
         .fixed = KernelChoices::Parse(fixed).value()});
    return log.ok() ? absl::StrJoin(*log, "\n") : std::string(log.status().message());
  }

  Result Run(int rows, bool bias = false) {
    trace_ = {};
    backend_->ops().MatMul(
        {x_.Rows(0, rows), weight_, bias ? bias_ : nullptr, {}, out_.Rows(0, rows)});
    std::vector<uint16_t> bits(out_.stride * rows);
    backend_->device().Download(bits.data(), out_.data, bits.size() * sizeof(Bf16));
    EXPECT_EQ(backend_->device().Synchronize(), absl::OkStatus());
    return {trace_.kernels, trace_.library_rows, bits};
  }

 private:
  Weight Noise(int rows, int cols, DType dtype = DType::kBf16) {
    const size_t bytes = cuda::LibraryOffer::Aligned(size_t{1} * rows * cols * SizeOf(dtype));
    buffers_.push_back(backend_->device().Allocate(bytes).value());
    const Weight matrix{.data = buffers_.back().get(), .dtype = dtype, .rows = rows, .cols = cols};
    backend_->packer().FillWeight(matrix, 0, 0, rows, {.seed = 100 + buffers_.size()});
    return matrix;
  }

  emulator::Trace trace_;
  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
  Weight weight_;
  Matrix x_, out_;
  const float* bias_;
  int head_dim_ = 0;
};

TEST(Tuner, TakesAnotherTileOnlyIfItIsThreePercentFaster) {
  TunedGemm close({.clock = ClockWith({{"GemmBf16/16x16", 0.98}})});
  EXPECT_THAT(close.Tune(), HasSubstr("128x128: 0 of 3 row counts leave the default"));
  EXPECT_THAT(close.Run(5).kernels, ElementsAre("GemmBf16/16x64"));

  TunedGemm clear({.clock = ClockWith({{"GemmBf16/16x16", 0.96}, {"GemmBf16/64x64", 0.5}})});
  // Half of a large tile's rows or more would be empty at 8 rows, so it is not timed there.
  EXPECT_THAT(clear.Tune(), HasSubstr("pdl=on,128x128@1-8=16x16,128x128@9-64=64x64"));
  EXPECT_THAT(clear.Run(5).kernels, ElementsAre("GemmBf16/16x16"));
  EXPECT_THAT(clear.Run(9).kernels, ElementsAre("GemmBf16/64x64"));
  EXPECT_EQ(clear.Run(9).bits, close.Run(9).bits);
}

TEST(Tuner, TheWgmmaTileIsTimedOrNamedOnlyWhereItCanRun) {
  emulator::Options options{.clock = ClockWith({{"GemmBf16/192x256", 0.5}})};
  TunedGemm hopper(options);
  EXPECT_THAT(hopper.Tune("pdl=off"), testing::EndsWith("pdl=off,128x128@1-64=192x256"));
  EXPECT_THAT(hopper.Run(20).kernels, ElementsAre("GemmBf16/192x256"));

  options.built_for_sm90a = false;
  TunedGemm other(options);
  EXPECT_THAT(other.Tune("pdl=off"), HasSubstr("0 of 3 row counts leave the default"));
  EXPECT_THAT(other.Tune("*=192x256"), HasSubstr("the tile 192x256 needs compute capability 9.0"));
  EXPECT_EQ(other.Run(20).bits, hopper.Run(20).bits);
}

TEST(Tuner, TheLogsChoicesRepeatThemselvesWithoutAClock) {
  const emulator::Options options{.library = {SplitKDot, OrderedDot}};
  emulator::Options timed = options;
  timed.clock = [](std::string_view kernel, const cuda::LaunchShape& shape) {
    return kernel == "GemmBf16/16x16" ? 0.9 : kernel == "library1" && shape.blocks == 32 ? 0.5 : 1;
  };
  const auto choices = [](const std::string& log) { return log.substr(log.rfind(' ') + 1); };
  const std::string measured = choices(TunedGemm(timed).Tune());
  EXPECT_EQ(measured, "pdl=on,128x128@1-64=16x16,128x128@32=cublaslt1");
  TunedGemm repeated(options);
  EXPECT_EQ(choices(repeated.Tune(measured, /*measure=*/false)), measured);
  EXPECT_THAT(repeated.Run(32).library_rows, ElementsAre(32));
}

TEST(Tuner, TurnedOffItChangesNothingAndRunsNoKernel) {
  TunedGemm gemm({.library = {OrderedDot}, .clock = ClockWith({{"library0", 0.1}})});
  const int64_t launches = gemm.trace().launches;
  EXPECT_THAT(gemm.Tune("", /*measure=*/false), testing::EndsWith("--kernel-choices pdl=off"));
  EXPECT_EQ(gemm.trace().launches, launches);
  EXPECT_THAT(gemm.Run(64).library_rows, IsEmpty());
  EXPECT_EQ(gemm.trace().overlaps, 0);
}

TEST(Tuner, TilesThatDisagreeStopTheStart) {
  TunedGemm gemm({.clock = ClockWith({{"GemmBf16/16x16", 0.5}}), .idle_kernels = "GemmBf16/16x16"});
  EXPECT_THAT(gemm.Tune(), HasSubstr("GEMM 128x128: with 8 rows, the tiles 16x64 and 16x16 give"));
}

TEST(Tuner, TheQkvGemmIsTimedAndComparedAsTheOneKernelThatItIs) {
  emulator::Options options{
      .library = {OrderedDot},
      .clock = ClockWith({{"GemmQkv/16x16", 0.5}, {"GemmBf16/32x64", 0.2}, {"library0", 0.1}})};
  TunedGemm sound(options);
  sound.MakeItProjectQkv();
  EXPECT_THAT(sound.Tune(), testing::EndsWith("pdl=on,128x128@1-64=16x16"));

  options.idle_kernels = "GemmQkv/16x16";
  TunedGemm faulty(options);
  faulty.MakeItProjectQkv();
  EXPECT_THAT(faulty.Tune("pdl=off"), HasSubstr("the tiles 16x64 and 16x16 give different bits"));
}

TEST(Tuner, TheLibraryTakesAQkvGemmIfItIsFasterTogetherWithASecondLaunch) {
  TunedGemm gemm(
      {.library = {OrderedDot}, .clock = ClockWith({{"library0", 0.4}, {"PrepareQkv", 0.4}})});
  gemm.MakeItProjectQkv();
  EXPECT_THAT(gemm.Tune("pdl=off"), HasSubstr("cuBLASLt runs 3 of 3"));
}

TEST(Tuner, AQkvGemmWithWideHeadsAndAGateIsTimedAsItsOwnKernel) {
  TunedGemm gemm({.clock = ClockWith({{"GemmQkv/16x16/wide", 0.5}})}, /*outputs=*/4 * 256);
  gemm.MakeItProjectQkv(256);
  EXPECT_THAT(gemm.Tune("pdl=off"), testing::EndsWith("1024x128@1-64=16x16"));
}

TEST(Tuner, AResultWithPaddedRowsTakesTheChosenTileAndNeverTheLibrary) {
  constexpr int kOutputs = 102;  // as DeltaNet's projection has with three value heads
  TunedGemm tuned(
      {.library = {OrderedDot}, .clock = ClockWith({{"GemmBf16/16x16", 0.5}, {"library0", 0.1}})},
      kOutputs);
  EXPECT_THAT(tuned.Tune("pdl=off"), HasSubstr("102x128@8=cublaslt0"));
  const TunedGemm::Result result = tuned.Run(8);
  EXPECT_THAT(result.library_rows, IsEmpty());
  EXPECT_THAT(result.kernels, ElementsAre("GemmBf16/16x16"));
  EXPECT_EQ(result.bits, TunedGemm({}, kOutputs).Run(8).bits);
}

TEST(Tuner, WithoutMemoryForATrialItKeepsTheDefaults) {
  TunedGemm gemm({.clock = ClockWith({{"GemmBf16/16x16", 0.5}})});
  const Buffer rest =
      gemm.backend().device().Allocate(gemm.backend().device().Memory()->free - 1000).value();
  const std::string log = gemm.Tune();
  EXPECT_THAT(log, HasSubstr("launch is off: there is no memory"));
  EXPECT_THAT(log, HasSubstr("128x128: keeps its defaults"));
  EXPECT_THAT(gemm.Run(5).kernels, ElementsAre("GemmBf16/16x64"));
}

TEST(TunedLibrary, TheFastestAlgorithmWithOurBitsTakesOnlyTheRowsThatItWasTriedAt) {
  TunedGemm gemm({.library = {OrderedDot, SplitKDot, nullptr, OrderedDot},
                  .clock = ClockWith({{"library0", 0.9}, {"library1", 0.1}, {"library3", 0.5}})});
  const std::string log = gemm.Tune();
  EXPECT_THAT(log, HasSubstr("cuBLASLt runs 3 of 3 cases; 3 trials of it gave other bits"));
  EXPECT_THAT(log, HasSubstr("128x128@64=cublaslt3"));
  EXPECT_THAT(gemm.Run(8).library_rows, ElementsAre(8));
  EXPECT_THAT(gemm.Run(9).library_rows, IsEmpty());
  // The last 14 rows are too few to cut again.
  EXPECT_THAT(gemm.Run(110).library_rows, ElementsAre(64, 32));
  EXPECT_EQ(gemm.Run(110).bits, TunedGemm().Run(110).bits);
}

TEST(TunedLibrary, AnAlgorithmIsAdmittedOnlyAtTheShapesWhereItKeepsTheOrder) {
  const auto splits_when_tall = [](auto* x, auto* weight, const cuda::LibraryShape& shape) {
    return (shape.rows > 32 ? SplitKDot : OrderedDot)(x, weight, shape);
  };
  TunedGemm gemm({.library = {splits_when_tall}});
  gemm.Tune("*=cublaslt");
  EXPECT_THAT(gemm.Run(110).library_rows, ElementsAre(32, 32, 32));
  EXPECT_EQ(gemm.Run(110).bits, TunedGemm().Run(110).bits);
}

TEST(TunedLibrary, ASplitShowsEvenInOneRowOfAShortSum) {
  for (const int inputs : {32, 48, 64}) {
    const auto backend = cuda::MakeBackend(emulator::MakeDevice({.library = {SplitKDot}})).value();
    const Buffer memory = backend->device().Allocate(sizeof(Bf16) * 16 * inputs).value();
    const Weight weight{.data = memory.get(), .rows = 16, .cols = inputs};
    backend->packer().FillWeight(weight, 0, 0, weight.rows, {});
    const GemmShape shape = GemmShape::Of(GemmShape::Kind::kDense, weight, /*gated=*/false);
    EXPECT_THAT(backend->device()
                    .Tune({.gemms = {{shape, {{{weight}}, /*plain=*/true, 1, 1}}},
                           .token_counts = {1},
                           .fixed = KernelChoices::Parse("pdl=off,*=cublaslt").value()})
                    .value(),
                testing::Contains(HasSubstr("runs 0 of 1 cases; 1 trials of it gave other bits")));
  }
}

TEST(TunedLibrary, AnAlgorithmThatRoundsItsResultOtherwiseIsRefused) {
  const auto truncates = [](auto* x, auto* weight, const cuda::LibraryShape& shape) {
    return FloatOf(BitsOf(OrderedDot(x, weight, shape)) & 0xffff0000u);
  };
  EXPECT_THAT(TunedGemm({.library = {truncates}}).Tune("*=cublaslt"), HasSubstr("runs 0 of 3"));
}

TEST(TunedLibrary, OurKernelRunsWithoutALibraryOrAGainOrWithABias) {
  EXPECT_THAT(TunedGemm().Tune(), HasSubstr("cuBLASLt is not used: the emulator has none"));
  TunedGemm gemm({.library = {OrderedDot}});
  EXPECT_THAT(gemm.Tune(), HasSubstr("runs 0 of 3"));
  EXPECT_THAT(gemm.Tune("*=cublaslt7"), HasSubstr("3 cases keep our kernel"));
  EXPECT_THAT(gemm.Tune("*=cublaslt"), HasSubstr("runs 3 of 3"));
  EXPECT_THAT(gemm.Run(64, /*bias=*/true).library_rows, IsEmpty());
}

TEST(TunedLibrary, AQuantisedWeightOfAnAdmittedShapeIsNotHandedOver) {
  TunedGemm gemm({.library = {OrderedDot}});
  gemm.Tune("*=cublaslt");
  // Every operand is aligned as the library wants it.
  const auto allocate = [&] { return gemm.backend().device().Allocate(1 << 16).value(); };
  const Buffer x = allocate(), weights = allocate(), out = allocate();
  for (const Quantization quantization : {Quantization{Encoding::kE4m3, 1, 128}, {}}) {
    const size_t before = gemm.trace().library_rows.size();
    gemm.backend().ops().MatMul(
        {.x = Matrix::Dense(x.get(), DType::kBf16, 64, 128),
         .weight = {.data = weights.get(), .rows = 128, .cols = 128, .quantization = quantization},
         .out = Matrix::Dense(out.get(), DType::kBf16, 64, 128)});
    EXPECT_EQ(gemm.backend().device().Synchronize(), absl::OkStatus());
    EXPECT_EQ(gemm.trace().library_rows.size() == before, quantization.enabled());
  }
}

TEST(DependentLaunch, IsAdmittedByItsTrialAndThenPrefetchesTheWeights) {
  TunedGemm gemm;
  const std::vector<uint16_t> plain = gemm.Run(3).bits;
  EXPECT_EQ(gemm.trace().overlaps + gemm.trace().prefetched_bytes, 0);
  EXPECT_THAT(gemm.Tune(), HasSubstr("launch is on: its trial gave the same bits"));
  EXPECT_EQ(gemm.Run(3).bits, plain);
  EXPECT_EQ(gemm.trace().overlaps, 1);
  EXPECT_EQ(gemm.trace().prefetched_bytes, 128 * 128 * sizeof(Bf16));
}

TEST(DependentLaunch, IsRefusedIfAnyKindOfKernelInALayerDoesNotWait) {
  for (const char* kernel : {"GemmQkv", "DecodeAttention", "GemmBf16", "AddNorm", "RouterLogits"}) {
    TunedGemm gemm({.hasty_kernels = kernel});
    EXPECT_THAT(gemm.Tune("pdl=on"), HasSubstr("launch is off: its trial gave other")) << kernel;
    gemm.Run(3);
    EXPECT_EQ(gemm.trace().overlaps, 0);
  }
}

TEST(DependentLaunch, IsNotTriedBeforeHopper) {
  emulator::Options options;
  options.gpu.major = 8;
  TunedGemm gemm(options);
  EXPECT_THAT(gemm.Tune("pdl=on"), HasSubstr("launch is off: it needs kernels built for sm_90"));
  EXPECT_EQ(gemm.trace().overlaps, 0);
}

TEST(KernelChoices, AreReadAsPeopleTypeThemAndRefusedByTheEntry) {
  EXPECT_EQ(KernelChoices::Parse(" *=32x64, 16x32@4-9=cublaslt2\r\npdl=off,").value().Text(),
            "pdl=off,*=32x64,16x32@4-9=cublaslt2");
  const auto error = [](const char* text) {
    return std::string(KernelChoices::Parse(text).status().message());
  };
  EXPECT_THAT(error("*=16x16,*=17x3"), HasSubstr("\"*=17x3\": expected cublaslt, a tile"));
  EXPECT_THAT(error("16x64"), HasSubstr("expected GEMM[@ROWS]=KERNEL"));
  EXPECT_THAT(error("*@9-4=16x64"), HasSubstr("a range such as"));
  EXPECT_THAT(error("*=cublaslt-1"), Not(IsEmpty()));
  EXPECT_THAT(error("pdl=maybe"), HasSubstr("expected on or off"));
}

TEST(KernelChoices, OneThatWouldChangeNothingIsRefusedWithThoseThatWould) {
  const GemmShape experts{GemmShape::Kind::kExperts, /*gated=*/true, Encoding::kNone, 32, 64};
  const auto error = [&](const char* text) {
    const TuningRequest request{.gemms = {{experts, {.rows_per_token = 4, .max_tokens = 3}}},
                                .token_counts = {1, 2, 4},
                                .fixed = KernelChoices::Parse(text).value()};
    return std::string(request.Check().message());
  };
  EXPECT_EQ(error("*=64x64,gated-experts-32x64@5-8=16x16"), "");
  EXPECT_THAT(error("32x64=16x16"), HasSubstr("this model's GEMMs are gated-experts-32x64"));
  EXPECT_THAT(error("*@5-7=16x16"), HasSubstr("the row counts are 4, 8, 12"));
  EXPECT_THAT(error("*=64x128"), HasSubstr("the tiles of gated-experts-32x64 are 16x16, "));
  EXPECT_THAT(error("*=cublaslt"), HasSubstr("cuBLASLt runs only dense"));
}

}  // namespace
}  // namespace lockstep
