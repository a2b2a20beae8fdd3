// The CPUs and the memory that this process may use, in a container or outside one.
#pragma once

#include <cstdint>
#include <filesystem>

namespace lockstep {

struct HostLimits {
  int cpus = 1;
  int64_t memory_bytes = 0;
};

// The affinity mask and the RAM, within the limits of the process's cgroups.
HostLimits ReadHostLimits();

// `machine`, lowered to the tightest limits of the process's cgroups (v1 or v2) and of their
// ancestors. A CPU quota is rounded down, since a GEMM waits for a thread that is throttled.
// /proc and the cgroups' mount points are looked for under `root`.
HostLimits WithinCgroups(HostLimits machine, const std::filesystem::path& root);

}  // namespace lockstep
