#include "server/api/lifecycle.h"

#include <gtest/gtest.h>

namespace lockstep {
namespace {

TEST(Lifecycle, AStartThatFailsGivesNoCallAnEngine) {
  Lifecycle lifecycle;
  EXPECT_TRUE(absl::IsUnavailable(lifecycle.engine().status()));
  lifecycle.Enter(Lifecycle::Phase::kStopped);
  EXPECT_TRUE(absl::IsUnavailable(lifecycle.engine().status()));
  EXPECT_TRUE(absl::IsUnavailable(lifecycle.Health()));
}

}  // namespace
}  // namespace lockstep
