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

// If the host's ranks have exactly a thread for each CPU of the affinity mask, binds this thread
// and those that it starts to one rank's share. Ranks wake one another many times in a step, and
// Linux would often put two on one core and leave another idle.
void BindToOwnCpus(int local_rank, int ranks, int threads);

// `machine`, lowered to the tightest limits of the process's cgroups (v1 or v2) and of their
// ancestors. A CPU quota is rounded down, since a GEMM waits for a thread that is throttled.
// /proc and the cgroups' mount points are looked for under `root`.
HostLimits WithinCgroups(HostLimits machine, const std::filesystem::path& root);

}  // namespace lockstep
