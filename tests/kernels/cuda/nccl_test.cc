// Our declarations against NVIDIA's header, and our calls against the double.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "kernels/cuda/device_backend.h"
#include "tests/cuda_emulator/emulator.h"

#ifdef LOCKSTEP_HAS_NCCL_HEADER
#include <nccl.h>
#endif

namespace lockstep {
namespace {

using std::chrono::seconds;
using testing::HasSubstr;

#ifdef LOCKSTEP_HAS_NCCL_HEADER
// Enumerations are ints and pointers are alike, so sizes say whether two signatures agree.
template <typename Result, typename... Parameters>
std::vector<size_t> SizesOf(Result (*)(Parameters...)) {
  return {sizeof(Result), sizeof(Parameters)...};  // NOLINT(bugprone-sizeof-expression)
}

TEST(NcclApi, IsThatOfTheHeader) {
  using cuda::nccl::Api, cuda::nccl::Config, cuda::nccl::Reduction, cuda::nccl::Result,
      cuda::nccl::Type;
  const auto same = [](auto ours, auto theirs) {
    return static_cast<int>(ours) == static_cast<int>(theirs);
  };
  EXPECT_TRUE(same(Result::kSuccess, ncclSuccess) && same(Result::kInProgress, ncclInProgress));
  EXPECT_TRUE(same(Type::kUint8, ncclUint8) && same(Type::kFloat16, ncclFloat16));
  EXPECT_TRUE(same(Type::kFloat32, ncclFloat32) && same(Type::kBfloat16, ncclBfloat16));
  EXPECT_TRUE(same(Reduction::kSum, ncclSum));
  const ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  EXPECT_EQ(Config().magic, config.magic);
  EXPECT_EQ(Config().version, NCCL_VERSION(2, 14, 0));
  EXPECT_EQ(offsetof(Config, blocking), offsetof(ncclConfig_t, blocking));

  const Api api{};
  EXPECT_EQ(SizesOf(api.comm_init_rank_config), SizesOf(decltype (&ncclCommInitRankConfig)()));
  EXPECT_EQ(SizesOf(api.send), SizesOf(decltype (&ncclSend)()));
  EXPECT_EQ(SizesOf(api.recv), SizesOf(decltype (&ncclRecv)()));
  EXPECT_EQ(SizesOf(api.broadcast), SizesOf(decltype (&ncclBroadcast)()));
  EXPECT_EQ(SizesOf(api.all_reduce), SizesOf(decltype (&ncclAllReduce)()));
}
#else
TEST(NcclApi, IsThatOfTheHeader) { GTEST_SKIP() << "a build without CUDA has no nccl.h"; }
#endif

struct Rank {
  int rank;
  Backend& backend;
  NcclGroup& group;
  char* memory;  // 64 bytes
};

// Runs `work` on two GPUs at once, and returns how it went on rank 1.
absl::Status OnTwoRanks(bool for_graphs, const std::function<absl::Status(const Rank&)>& work) {
  const auto make = [] { return cuda::MakeBackend(emulator::MakeDevice({})).value(); };
  const std::unique_ptr<Backend> backends[] = {make(), make()};
  const std::string id = backends[0]->interconnect().value()->NewNcclId().value();
  std::unique_ptr<NcclGroup> groups[2];
  const auto run = [&](int rank) {
    groups[rank] = backends[rank]
                       ->interconnect()
                       .value()
                       ->JoinNccl({id, rank, 2, seconds(600), nullptr, for_graphs})
                       .value();
    const Buffer memory = backends[rank]->device().Allocate(64).value();
    absl::Status status =
        work({rank, *backends[rank], *groups[rank], static_cast<char*>(memory.get())});
    status.Update(groups[rank]->Fault());
    return status;
  };
  const std::jthread first([&] { run(0).IgnoreError(); });
  return run(1);
}

absl::Status Swap(const Rank& me, size_t sent, size_t received) {
  const Transfer sends[] = {{1 - me.rank, me.memory, sent}};
  const Transfer receives[] = {{1 - me.rank, me.memory + 32, received}};
  me.group.Exchange(sends, receives);
  return absl::OkStatus();
}

TEST(NcclGroup, ABroadcastArrivesInItsOwnType) {
  const auto work = [](const Rank& me) {
    float value = me.rank == 0 ? 2.5f : 0;
    me.backend.device().Upload(me.memory, &value, sizeof(value));
    absl::Status status = me.group.Broadcast(me.memory, sizeof(value), Element::kF32);
    me.backend.device().Download(&value, me.memory, sizeof(value));
    EXPECT_EQ(me.backend.device().Synchronize(), absl::OkStatus());
    EXPECT_EQ(value, 2.5f);
    return status;
  };
  EXPECT_EQ(OnTwoRanks(false, work), absl::OkStatus());
}

TEST(NcclGroup, AWaitForSeveralBroadcastsCanBeGivenUpAfterTheFirst) {
  const auto make = [] { return cuda::MakeBackend(emulator::MakeDevice({})).value(); };
  const std::unique_ptr<Backend> trainer = make(), daemon = make();
  const std::string id = trainer->interconnect().value()->NewNcclId().value();
  std::unique_ptr<NcclGroup> sender;
  std::atomic<bool> has_sent = false;
  const std::jthread first([&] {
    sender = trainer->interconnect().value()->JoinNccl({id, 0, 2, seconds(600)}).value();
    const Buffer memory = trainer->device().Allocate(8).value();
    EXPECT_EQ(sender->Broadcast(memory.get(), 8, Element::kByte), absl::OkStatus());
    has_sent = true;
  });
  const auto group = daemon->interconnect()
                         .value()
                         ->JoinNccl({id, 1, 2, seconds(600), [&] { return has_sent.load(); }})
                         .value();
  const Buffer memory = daemon->device().Allocate(8).value();
  const BroadcastBuffer both[] = {{memory.get(), 8}, {memory.get(), 8}};
  EXPECT_THAT(group->BroadcastEach(both).ToString(), HasSubstr("broadcasting: it was given up"));
}

TEST(NcclGroup, APeerThatNeverJoinsIsTimedOut) {
  const auto backend = cuda::MakeBackend(emulator::MakeDevice({})).value();
  EXPECT_THAT(
      backend->interconnect()
          .value()
          ->JoinNccl({backend->interconnect().value()->NewNcclId().value(), 1, 2, seconds(0)})
          .status()
          .ToString(),
      HasSubstr("while joining: no answer"));
}

TEST(NcclDouble, FailsOnCountsThatDiffer) {
  EXPECT_EQ(OnTwoRanks(true, [](const Rank& me) { return Swap(me, 8, 8); }), absl::OkStatus());
  EXPECT_THAT(OnTwoRanks(true, [](const Rank& me) { return Swap(me, 8, 8 + me.rank); }).ToString(),
              HasSubstr("count 8, capture 0, and rank 1 expected kind 0, type 1, count 9"));
}

TEST(NcclDouble, FailsOnTypesThatDiffer) {
  const auto work = [](const Rank& me) {
    return me.group.Broadcast(me.memory, 8, me.rank == 0 ? Element::kBf16 : Element::kF16);
  };
  EXPECT_FALSE(OnTwoRanks(false, work).ok());
}

TEST(NcclDouble, FailsOnCallsInAnotherOrder) {
  const auto work = [](const Rank& me) {
    if (me.rank == 0) Swap(me, 8, 8).IgnoreError();
    absl::Status status = me.group.Broadcast(me.memory, 8, Element::kByte);
    if (me.rank == 1) Swap(me, 8, 8).IgnoreError();
    return status;
  };
  EXPECT_FALSE(OnTwoRanks(true, work).ok());
}

TEST(NcclDouble, FailsIfOnlyOneRankReplaysAGraph) {
  const auto work = [](const Rank& me) {
    const std::function<void()> swap = [&] { Swap(me, 8, 8).IgnoreError(); };
    (me.rank == 0 ? me.backend.device().Record(swap) : swap)();
    return absl::OkStatus();
  };
  EXPECT_THAT(OnTwoRanks(true, work).ToString(), HasSubstr("capture 1, and rank 1 expected"));
}

}  // namespace
}  // namespace lockstep
