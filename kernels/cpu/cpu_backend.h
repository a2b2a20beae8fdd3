// The CPU backend. It equals the ReferenceBackend of its arithmetic bit for bit, on every SIMD
// target and with any number of threads.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cpu/bf16_dot.h"

namespace lockstep {

struct CpuOptions {
  int threads = 1;     // counts the thread that calls the ops
  std::string target;  // one of CpuTargets(); empty: the best one that this CPU runs
  // That of a GPU gives the GPU's bits, in several times the time.
  Arithmetic arithmetic = Arithmetic::kFma;
  // For tests: stands in for the bf16 dot instruction, on any target.
  cpu::DotModel dot_model = nullptr;
};

// Every SIMD target that this machine can run, best first. The last is always "portable".
std::vector<std::string> CpuTargets();

// The layout of a packed weight depends on the target, so only the backend that wrote one may
// read it.
absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const CpuOptions& options);

}  // namespace lockstep
