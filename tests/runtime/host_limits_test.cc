#include "runtime/executor/host_limits.h"

#include "tests/loaders/scratch_folder.h"

namespace lockstep {
namespace {

constexpr int64_t kGibibyte = int64_t{1} << 30;

class CgroupTest : public ScratchFolderTest {
 protected:
  // The CPUs and the GiB that are left of a machine with 64 and 512.
  using Left = std::pair<int, int64_t>;
  Left Read() const {
    const HostLimits limits = WithinCgroups({.cpus = 64, .memory_bytes = 512 * kGibibyte}, folder_);
    return {limits.cpus, limits.memory_bytes / kGibibyte};
  }

  void MountV2(const std::string& own_cgroup) const {
    Write("proc/self/cgroup", "0::" + own_cgroup + "\n");
    Write("proc/self/mountinfo",
          "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
          "30 22 0:26 / /cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n");
  }
  void Gibibytes(const std::string& file, int64_t count) const {
    Write(file, std::to_string(count * kGibibyte) + "\n");
  }
};

TEST_F(CgroupTest, WithoutLimitsTheMachineIsLeft) {
  EXPECT_EQ(Read(), Left(64, 512));
  MountV2("/");
  Write("cgroup/cpu.max", "max 100000\n");
  Write("cgroup/memory.max", "max\n");
  EXPECT_EQ(Read(), Left(64, 512));
  Write("cgroup/cpu.max", "12800000 100000\n");
  Gibibytes("cgroup/memory.max", 1024);
  EXPECT_EQ(Read(), Left(64, 512));
}

TEST_F(CgroupTest, AQuotaIsRoundedDownToOneCpuAtLeast) {
  MountV2("/");
  Write("cgroup/cpu.max", "190000 50000\n");
  EXPECT_EQ(Read().first, 3);
  Write("cgroup/cpu.max", "25000 100000\n");
  EXPECT_EQ(Read().first, 1);
}

TEST_F(CgroupTest, TheTightestAncestorCountsAndNoSiblingDoes) {
  MountV2("/pods/pod:1/app");
  Write("cgroup/pods/cpu.max", "400000 100000\n");
  Write("cgroup/pods/pod:1/app/cpu.max", "800000 100000\n");
  Gibibytes("cgroup/pods/memory.max", 32);
  Gibibytes("cgroup/pods/pod:1/memory.max", 16);
  Gibibytes("cgroup/pods/pod:1/sidecar/memory.max", 1);
  EXPECT_EQ(Read(), Left(4, 16));
  Gibibytes("cgroup/pods/pod:1/app/memory.high", 12);
  EXPECT_EQ(Read(), Left(4, 12));
}

TEST_F(CgroupTest, V1IsReadWhereAMountStartsAtTheContainer) {
  Write("proc/self/cgroup", "5:memory:/docker/abc/job\n4:cpu,cpuacct:/docker/abc\n0::/\n");
  Write("proc/self/mountinfo",
        "37 36 0:33 /docker/abc /v1/cpu\\040time ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
        "38 36 0:34 /docker/abc /v1/memory ro - cgroup cgroup rw,memory\n"
        "39 36 0:34 /docker/other /elsewhere ro - cgroup cgroup rw,memory\n");
  Write("v1/cpu time/cpu.cfs_quota_us", "-1\n");
  Write("v1/cpu time/cpu.cfs_period_us", "100000\n");
  Write("v1/memory/memory.limit_in_bytes", "9223372036854771712\n");
  Gibibytes("elsewhere/memory.limit_in_bytes", 1);
  EXPECT_EQ(Read(), Left(64, 512));
  Write("v1/cpu time/cpu.cfs_quota_us", "200000\n");
  Gibibytes("v1/memory/job/memory.limit_in_bytes", 6);
  EXPECT_EQ(Read(), Left(2, 6));
}

}  // namespace
}  // namespace lockstep
