// The CUDA kernels on a real GPU, against the reference whose arithmetic the self-check finds,
// or that --arithmetic names.

#include "kernels/cuda/cuda_backend.h"
#include "tests/kernels/conformance.h"
#include "tests/kernels/cuda/path_cases.h"
#include "tests/kernels/cuda/real_sizes.h"

namespace lockstep {
namespace {

TEST_P(Conformance, EveryTileAndPathEqualsTheReference) {
  for (const check::Path& path : check::SmallPaths()) {
    backend_->device().PreferLargeTiles(path.multiprocessors == 1);
    ExpectConforms(path.cases);
  }
}

TEST_P(Conformance, GridsThatFillTheGpuEqualTheReference) { ExpectConforms(check::FullGpuCases()); }

TEST_P(Conformance, RealSizesOfADecodeEqualTheReference) {
  for (const std::string& line :
       check::WrongGemms(*backend_, arithmetic_, check::Qwen3MoeShape(), {1, 64, 256})) {
    ADD_FAILURE() << line;
  }
}

TEST_P(Conformance, RealSizesOfAPrefillEqualTheReference) {
  for (const std::string& line :
       check::WrongGemms(*backend_, arithmetic_, check::Qwen3MoeShape(), {2048})) {
    ADD_FAILURE() << line;
  }
}

INSTANTIATE_TEST_SUITE_P(Cuda, Conformance,
                         testing::Values(Subject{.name = "Device0",
                                                 .make = [] { return MakeCudaBackend(); },
                                                 .optional = true}),
                         SubjectName);

}  // namespace
}  // namespace lockstep
