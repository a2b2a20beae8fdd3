// The CUDA kernels on a real GPU, against the reference whose arithmetic the self-check finds,
// or that --arithmetic names.

#include "kernels/cuda/cuda_backend.h"
#include "tests/kernels/conformance.h"
#include "tests/kernels/conformance_cases.h"
#include "tests/kernels/cuda/path_cases.h"
#include "tests/kernels/cuda/real_sizes.h"
#include "tests/kernels/cuda/step_probe.h"

namespace lockstep {
namespace {

void ExpectRightGemms(Backend& backend, Arithmetic arithmetic, const check::MoeShape& model,
                      const std::vector<int>& token_counts = {1, 64, 512}) {
  for (const std::string& line : check::WrongGemms(backend, arithmetic, model, token_counts)) {
    ADD_FAILURE() << line;
  }
}

TEST_P(Conformance, EveryTileAndPathEqualsTheReference) {
  for (const check::Path& path : check::SmallPaths()) {
    backend_->device().PreferLargeTiles(path.multiprocessors == 1);
    ExpectConforms(path.cases);
  }
}

TEST_P(Conformance, SubnormalAndEveryOtherGateOfTheLargestTileEqualsTheReference) {
  backend_->device().PreferLargeTiles(true);
  ExpectConforms({check::EveryGateCase(/*plain=*/true), check::EveryGateCase(/*plain=*/false)});
}

// On Hopper this compares wgmma with mma.sync, whatever the model says.
TEST_P(Conformance, SubnormalProbeGivesTheSameBitsOnTheLargestTile) {
  const int products = arithmetic_ == Arithmetic::kAmpere ? 8 : 16;
  for (const bool first : {false, true}) {
    const check::ProbeShape shape{.rows = 32, .outputs = 256, .steps_come_first = first};
    backend_->device().PreferLargeTiles(false);
    const auto small = check::ProbeSteps(*backend_, products, shape);
    backend_->device().PreferLargeTiles(true);
    const auto large = check::ProbeSteps(*backend_, products, shape);
    ASSERT_TRUE(small.ok() && large.ok()) << small.status() << large.status();
    for (size_t i = 0; i < small->size(); ++i) {
      EXPECT_TRUE((*large)[i].records == (*small)[i].records) << (*small)[i].topic;
    }
  }
}

TEST_P(Conformance, HugeAndNanScalesOnTheLargestTilesEqualTheReference) {
  backend_->device().PreferLargeTiles(true);
  ExpectConforms(check::HugeScaleCases());
}

TEST_P(Conformance, ManyExpertsEqualTheReference) { ExpectConforms(check::ManyExpertCases()); }

TEST_P(Conformance, GridsThatFillTheGpuEqualTheReference) { ExpectConforms(check::FullGpuCases()); }

TEST_P(Conformance, RealSizesOfADecodeEqualTheReference) {
  ExpectRightGemms(*backend_, arithmetic_, check::Qwen3MoeShape(), {1, 64, 256});
}

TEST_P(Conformance, RealSizesOfAPrefillEqualTheReference) {
  ExpectRightGemms(*backend_, arithmetic_, check::Qwen3MoeShape(), {2048});
}

TEST_P(Conformance, RealSizesOfQwen35EqualTheReference) {
  ExpectRightGemms(*backend_, arithmetic_, check::kQwen35Shape);
}
TEST_P(Conformance, RealSizesOfQwen3NextEqualTheReference) {
  ExpectRightGemms(*backend_, arithmetic_, check::kQwen3NextShape);
}
TEST_P(Conformance, RealSizesOfGptOssEqualTheReference) {
  ExpectRightGemms(*backend_, arithmetic_, check::kGptOssShape);
}
TEST_P(Conformance, RealSizesOfGatedDeltaNetEqualTheReference) {
  ExpectConforms(check::RealRecurrenceCases());
}
TEST_P(Conformance, RealSizesOfWideHeadsAndWindowsEqualTheReference) {
  ExpectConforms(check::RealAttentionCases());
}
TEST_P(Conformance, RealSizesOfBiasedAndSharedExpertsEqualTheReference) {
  backend_->device().PreferLargeTiles(true);
  ExpectConforms(check::RealExpertCases());
}

INSTANTIATE_TEST_SUITE_P(Cuda, Conformance,
                         testing::Values(Subject{.name = "Device0",
                                                 .make = [] { return MakeCudaBackend(); },
                                                 .optional = true}),
                         SubjectName);

}  // namespace
}  // namespace lockstep
