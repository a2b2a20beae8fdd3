// The tensor-core model against h100_edge_steps.txt: what `tests/gpu.sh --only subnormals` recorded
// on an H100 80GB HBM3. It has the zeros, subnormals and overflows that published records lack.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>

#include "tests/kernels/cuda/step_probe.h"

namespace lockstep::check {
namespace {

TEST(EdgeStepsOfAnH100, AreThoseOfTheHopperModelAndOfNoOtherLowestExponent) {
  std::ifstream file(LOCKSTEP_EDGE_STEPS);
  const ProbedSteps recorded{"all", ReadStepRecords(file, reference::kHopperTensorCore.products)};
  ASSERT_EQ(recorded.records.size(), 919);
  EXPECT_THAT(Disagreements({recorded}, reference::kHopperTensorCore), testing::IsEmpty());
  for (const int change : {-1, 1, 7}) {
    reference::TensorCore other = reference::kHopperTensorCore;
    other.lowest_exponent += change;
    EXPECT_THAT(Disagreements({recorded}, other), testing::SizeIs(1)) << change;
  }
}

}  // namespace
}  // namespace lockstep::check
