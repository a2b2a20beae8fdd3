#include "runtime/executor/memory_plan.h"

#include <gtest/gtest.h>

namespace lockstep {
namespace {

TEST(MemoryPlan, FitsRecurrentStatesAndTheirSnapshotsIntoAGpu) {
  constexpr int64_t kState = 64 << 20, kRoom = 600 * kState;
  ModelInfo model;
  model.spec.max_positions = 1 << 18;
  model.cache.Add(FullAttention(), {10 << 10});
  model.cache.Add(Recurrent(), {kState / 4, DType::kF32});
  const auto plan = [&](ModelOptions options) {
    options.gpu_memory_utilization = 1;
    PlanLimits(options, /*gpu=*/true, model);
    const SchedulingLimits limits =
        PlanCache(model, options, DeviceMemory{kRoom, kRoom}, 0).value();
    EXPECT_LE(model.cache.BoundedBytes(limits) + int64_t{limits.blocks} * 16 * (20 << 10), kRoom);
    return std::pair(limits.max_sequences, limits.cached_prefixes);
  };
  EXPECT_EQ(plan({}), std::pair(100, 100 + 398 / 3));
  EXPECT_EQ(plan({.max_num_seqs = 150}), std::pair(150, 150 + 298 / 3));
  EXPECT_EQ(plan({.max_num_seqs = 1024}), std::pair(200, 200 + 198 / 3));
  EXPECT_EQ(plan({.state_snapshots = 30}), std::pair(190, 30));
}

}  // namespace
}  // namespace lockstep
