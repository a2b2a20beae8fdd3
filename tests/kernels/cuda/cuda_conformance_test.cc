// The CUDA kernels on a real GPU, against the reference whose arithmetic the self-check finds,
// or that --arithmetic names.

#include "kernels/cuda/cuda_backend.h"
#include "tests/kernels/conformance.h"
#include "tests/kernels/cuda/path_cases.h"
#include "tests/kernels/cuda/real_sizes.h"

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
