// Single tensor-core steps where the published records have none: zeros, subnormals, the lowest
// alignment exponents, overflow, cancellation, infinities and NaNs.
#pragma once

#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/reference/tensor_core.h"
#include "tests/kernels/tensor_core_records.h"

namespace lockstep::check {

// The steps that try one thing.
struct ProbedSteps {
  std::string topic;
  std::vector<StepRecord> records;
};

// The GEMM around the steps, whose size chooses its kernel. The rest of it is zeros.
struct ProbeShape {
  int rows = 16;  // at least this many, and outputs too
  int outputs = 16;
  bool steps_come_first = false;  // in K, where they meet the initial accumulator
};

// Runs steps of `products` products, 8 or 16, through MatMul. A record's c and d are both what the
// device gave, whatever any model says.
absl::StatusOr<std::vector<ProbedSteps>> ProbeSteps(Backend& backend, int products,
                                                    const ProbeShape& shape = {});

// A line for each topic on which `model` lacks the device's bits. All NaNs are equal.
std::vector<std::string> Disagreements(const std::vector<ProbedSteps>& probed,
                                       const reference::TensorCore& model);

// Replaces the file, in the format that ReadStepRecords reads.
absl::Status SaveRecords(const std::vector<ProbedSteps>& probed, const std::string& path);

}  // namespace lockstep::check
