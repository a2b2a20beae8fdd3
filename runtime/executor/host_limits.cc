#include "runtime/executor/host_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace lockstep {
namespace {

// None if there is no such file.
std::vector<std::string> LinesOfFile(const std::filesystem::path& path) {
  std::vector<std::string> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

// The word at that place in a cgroup's file. No limit is 0, be it spelt max, -1 or not at all.
int64_t CgroupNumber(const std::filesystem::path& path, int place = 0) {
  std::ifstream file(path);
  std::string word;
  for (int i = 0; i <= place; ++i) file >> word;
  int64_t number = 0;
  return file && absl::SimpleAtoi(word, &number) ? std::max<int64_t>(number, 0) : 0;
}

// The process's cgroup under each controller of v1. That of v2 is under the empty name.
std::map<std::string, std::string> OwnCgroups(const std::filesystem::path& root) {
  std::map<std::string, std::string> cgroups;
  for (const std::string& line : LinesOfFile(root / "proc/self/cgroup")) {
    // 4:cpu,cpuacct:/kubepods/pod1
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    for (const auto controller : absl::StrSplit(fields[1], ',')) {
      cgroups[std::string(controller)] = fields[2];
    }
  }
  return cgroups;
}

// mountinfo writes a space as \040, and a backslash as \134.
std::filesystem::path MountinfoPath(const std::string& field) {
  std::string path;
  return absl::CUnescape(field, &path) ? path : field;
}

// The folders of the process's cgroups, and of those ancestors that are mounted.
std::vector<std::filesystem::path> CgroupFolders(const std::filesystem::path& root) {
  const std::map<std::string, std::string> own = OwnCgroups(root);
  std::vector<std::filesystem::path> folders;
  for (const std::string& line : LinesOfFile(root / "proc/self/mountinfo")) {
    // 37 36 0:33 /kubepods /sys/fs/cgroup/cpu rw shared:9 - cgroup cgroup rw,cpu,cpuacct
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (type != "cgroup" && type != "cgroup2") continue;
    const std::string controllers = type == "cgroup" ? fields.back() : "";
    for (const auto controller : absl::StrSplit(controllers, ',')) {
      const auto cgroup = own.find(std::string(controller));
      if (cgroup == own.end()) continue;
      // A container's mount often starts at its own cgroup, and not at the host's root.
      const std::filesystem::path below =
          std::filesystem::path(cgroup->second).lexically_relative(MountinfoPath(fields[3]));
      if (below.empty() || *below.begin() == "..") continue;
      folders.push_back(root / MountinfoPath(fields[4]).relative_path());
      for (const std::filesystem::path& part : below) folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

}  // namespace

HostLimits WithinCgroups(HostLimits machine, const std::filesystem::path& root) {
  HostLimits limits = machine;
  const auto obey_quota = [&](int64_t quota, int64_t period) {
    if (quota == 0 || period == 0) return;
    limits.cpus = static_cast<int>(std::clamp<int64_t>(quota / period, 1, limits.cpus));
  };
  for (const std::filesystem::path& folder : CgroupFolders(root)) {
    obey_quota(CgroupNumber(folder / "cpu.max"), CgroupNumber(folder / "cpu.max", 1));
    obey_quota(CgroupNumber(folder / "cpu.cfs_quota_us"),
               CgroupNumber(folder / "cpu.cfs_period_us"));
    for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      if (const int64_t bytes = CgroupNumber(folder / file); bytes > 0) {
        limits.memory_bytes = std::min(limits.memory_bytes, bytes);
      }
    }
  }
  return limits;
}

HostLimits ReadHostLimits() {
  cpu_set_t cpus;
  return WithinCgroups(
      {.cpus = sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? CPU_COUNT(&cpus) : 1,
       .memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)},
      "/");
}

void BindToOwnCpus(int local_rank, int ranks, int threads) {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof(cpus), &cpus) != 0 || CPU_COUNT(&cpus) != ranks * threads) return;
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus) && seen++ / threads != local_rank) CPU_CLR(cpu, &cpus);
  }
  sched_setaffinity(0, sizeof(cpus), &cpus);
}

}  // namespace lockstep
