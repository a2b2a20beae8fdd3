#include "kernels/cpu/cpu_backend.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "hwy/targets.h"

namespace lockstep {
namespace cpu {

// target_backend.cc defines it once for each target in CMakeLists.txt.
using Factory = std::unique_ptr<Backend>(const CpuOptions& options, std::string description);
namespace avx3 {
Factory MakeBackend;
}
namespace avx2 {
Factory MakeBackend;
}
namespace neon {
Factory MakeBackend;
}
namespace portable {
Factory MakeBackend;
}

}  // namespace cpu

namespace {

constexpr int kMaxThreads = 1024;

struct Target {
  const char* name;
  cpu::Factory* make;
};

std::vector<Target> RunnableTargets() {
  std::vector<Target> targets;
#if defined(__x86_64__)
  const int64_t supported = hwy::SupportedTargets();
  if ((supported & HWY_AVX3) != 0) targets.push_back({"AVX3", cpu::avx3::MakeBackend});
  if ((supported & HWY_AVX2) != 0) targets.push_back({"AVX2", cpu::avx2::MakeBackend});
#elif defined(__aarch64__)
  targets.push_back({"NEON", cpu::neon::MakeBackend});
#endif
  targets.push_back({"portable", cpu::portable::MakeBackend});
  return targets;
}

}  // namespace

std::vector<std::string> CpuTargets() {
  std::vector<std::string> names;
  for (const Target& target : RunnableTargets()) names.emplace_back(target.name);
  return names;
}

absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const CpuOptions& options) {
  if (options.threads < 1 || options.threads > kMaxThreads) {
    return absl::InvalidArgumentError(
        absl::StrFormat("threads: %d, expected 1 to %d", options.threads, kMaxThreads));
  }
  if (options.arithmetic == Arithmetic::kUnknown) {
    return absl::InvalidArgumentError("arithmetic: unknown, expected fma, hopper or ampere");
  }
  for (const Target& target : RunnableTargets()) {
    if (!options.target.empty() && options.target != target.name) continue;
    return target.make(options, absl::StrFormat("%s, %d thread%s", target.name, options.threads,
                                                options.threads == 1 ? "" : "s"));
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("CPU target: \"%s\", expected one that this machine runs (%s)",
                      options.target, absl::StrJoin(CpuTargets(), ", ")));
}

}  // namespace lockstep
