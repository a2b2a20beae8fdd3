// Small kernels with one fault each, and what the emulator makes of them.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <filesystem>
#include <numeric>
#include <string>
#include <vector>

#include "kernels/cuda/shared_tile.cuh"
#include "kernels/cuda/stream.h"

namespace lockstep::cuda {
namespace {

using emulator::CopyTiming;
using emulator::Options;
using emulator::Order;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr uint32_t kPoisonWord = 0xffffffffu;
constexpr int kWords = 12;
constexpr LaunchShape kTwoWarps{.blocks = 1, .threads = 64, .shared_bytes = 64};

struct Result {
  std::string failure;
  std::array<uint32_t, kWords> words{};
};

// A kernel in two parts, around the wait for earlier kernels.
struct Parts {
  void (*before)(uint32_t*);
  void (*after)(uint32_t*);  // null: it returns without the wait
  uint32_t* words = nullptr;
};

void PartsKernel(Parts parts) {
  parts.before(parts.words);
  if (parts.after == nullptr) return;
  AwaitEarlierKernels();
  parts.after(parts.words);
}

void Nothing(uint32_t* /*words*/) {}

// The kernel is given kWords of fresh device memory.
Result RunParts(Parts parts, const LaunchShape& shape = kTwoWarps, const Options& options = {}) {
  const auto device = emulator::MakeDevice(options);
  Result result;
  auto* words = parts.words = static_cast<uint32_t*>(device->Allocate(sizeof(result.words)));
  Stream(*device, {}).Launch("Kernel", PartsKernel, shape, parts);
  device->CopyToHost(result.words.data(), words, sizeof(result.words));
  device->Free(words);
  result.failure = device->Synchronize();
  return result;
}

Result RunKernel(void (*kernel)(uint32_t*), const LaunchShape& shape = kTwoWarps,
                 const Options& options = {}) {
  return RunParts({Nothing, kernel}, shape, options);
}

TEST(Emulator, FreshMemoryIsPoisonedAndSoIsSharedMemoryForEachBlock) {
  const auto kernel = [](uint32_t* words) {
    words[blockIdx.x] = std::exchange(*SharedMemory<uint32_t>(), 0) - 1;
  };
  const Result result = RunKernel(kernel, {.blocks = 2, .threads = 1, .shared_bytes = 4});
  EXPECT_EQ(result.words[0], kPoisonWord - 1);
  EXPECT_EQ(result.words[1], kPoisonWord - 1);
  EXPECT_EQ(result.words[2], kPoisonWord);
}

TEST(Emulator, BlocksAndWarpsRunInTheChosenOrder) {
  const auto order = [](const Options& options) {
    const auto kernel = [](uint32_t* words) {
      if (Lane() == 0) words[atomicAdd(&words[kWords - 1], 1) + 1] = 10 * blockIdx.x + Warp();
    };
    const Result result = RunKernel(kernel, {.blocks = 2, .threads = 96}, options);
    return std::vector(result.words.begin(), result.words.begin() + 6);
  };
  EXPECT_THAT(order({.order = Order::kForward}), ElementsAre(0, 1, 2, 10, 11, 12));
  EXPECT_THAT(order({.order = Order::kBackward}), ElementsAre(12, 11, 10, 2, 1, 0));
  EXPECT_EQ(order({.seed = 1}), order({.seed = 1}));
  EXPECT_NE(order({.seed = 1}), order({.seed = 2}));
}

TEST(Emulator, ALateCopyIsPoisonUntilItsOwnGroupIsWaitedFor) {
  const auto kernel = [](uint32_t* words) {
    Chunk* shared = SharedMemory<Chunk>();
    shared[0].words[0] = shared[1].words[0] = 1;
    words[0] = 7;
    CopyAsync(&shared[0], words, true);
    CommitCopies();
    CopyAsync(&shared[1], nullptr, false);
    CommitCopies();
    words[4] = shared[0].words[0];
    WaitForCopies<1>();
    words[5] = shared[0].words[0];
    words[6] = shared[1].words[0];
    WaitForCopies<0>();
    words[7] = shared[1].words[0];
  };
  const auto seen = [&](CopyTiming copies) {
    const Result result =
        RunKernel(kernel, {.blocks = 1, .threads = 1, .shared_bytes = 32}, {.copies = copies});
    return std::vector(result.words.begin() + 4, result.words.begin() + 8);
  };
  EXPECT_THAT(seen(CopyTiming::kLate), ElementsAre(kPoisonWord, 7, kPoisonWord, 0));
  EXPECT_THAT(seen(CopyTiming::kEager), ElementsAre(7, 7, 0, 0));
}

TEST(Emulator, ThreadsThatHaveReturnedCountAsArrivedAtABarrier) {
  const Result result = RunKernel([](uint32_t* words) {
    if (Thread() >= 20) return;
    __syncthreads();
    words[0] = 5;
  });
  EXPECT_EQ(result.failure, "");
  EXPECT_EQ(result.words[0], 5);
}

TEST(Emulator, ReportsWarpsAtDifferentBarriersAndThenRunsTheNextKernel) {
  const Result stuck = RunKernel([](uint32_t*) {
    if (Warp() == 0) return __syncthreads();
    __syncthreads();
  });
  EXPECT_THAT(stuck.failure, HasSubstr("Kernel: block (0, 0): emulator_test.cc:"));
  EXPECT_THAT(stuck.failure, HasSubstr("deadlock: other warps wait at emulator_test.cc:"));
  EXPECT_EQ(
      RunKernel([](uint32_t* words) { words[0] = __ballot_sync(kAllLanes, Lane() < 3); }).words[0],
      7);
}

TEST(Emulator, ReportsAWarpInstructionThatSomeLanesMiss) {
  const auto diverges = [](uint32_t*) {
    if (Lane() < 16) __shfl_xor_sync(kAllLanes, 0, 1);
    __syncthreads();
  };
  const auto returns = [](uint32_t*) {
    if (Lane() < 16) __shfl_xor_sync(kAllLanes, 0, 1);
  };
  EXPECT_THAT(RunKernel(diverges).failure, HasSubstr("deadlock: other lanes"));
  EXPECT_THAT(RunKernel(returns).failure, HasSubstr("lanes are missing"));
}

TEST(Emulator, ReportsBadAddressesInCopiesAndMatrixLoads) {
  const auto misaligned = [](uint32_t* words) {
    CopyAsync(SharedMemory<Chunk>(), words + 1, true);
  };
  const auto beyond = [](uint32_t* words) {
    CopyAsync(SharedMemory<Chunk>(), words + kWords, true);
  };
  const auto beyond_shared = [](uint32_t* words) {
    CopyAsync(SharedMemory<Chunk>() + 4, words, true);
  };
  const auto misaligned_row = [](uint32_t*) {
    uint32_t fragment[4];
    LoadMatrices(fragment, SharedMemory<char>() + 8);
  };
  EXPECT_THAT(RunKernel(misaligned).failure, HasSubstr("cp.async from"));
  EXPECT_THAT(RunKernel(beyond).failure, HasSubstr("cp.async from"));
  EXPECT_THAT(RunKernel(beyond_shared).failure, HasSubstr("outside shared memory"));
  EXPECT_THAT(RunKernel(misaligned_row).failure, HasSubstr("misaligned address in shared"));
}

TEST(Emulator, ReportsOverrunsTooSmallToReachAGuardPage) {
  EXPECT_THAT(RunKernel([](uint32_t* words) { words[kWords] = 0; }).failure,
              HasSubstr("beyond the end"));
  EXPECT_THAT(RunKernel([](uint32_t*) { SharedMemory<std::array<char, 65>>(); }).failure,
              HasSubstr("too little shared memory"));
}

TEST(Emulator, RefusesLaunchesThatAGpuWould) {
  const auto failure = [](const LaunchShape& shape) {
    return RunKernel([](uint32_t*) {}, shape).failure;
  };
  EXPECT_THAT(failure({.blocks = 1, .threads = 1025}), HasSubstr("limit on threads"));
  EXPECT_THAT(failure({.blocks = 1, .blocks_y = 65536, .threads = 1}), HasSubstr("the grid"));
  EXPECT_EQ(failure({.blocks = 1, .threads = 1, .shared_bytes = kHopperSharedBytes}), "");
  EXPECT_THAT(failure({.blocks = 1, .threads = 1, .shared_bytes = kHopperSharedBytes + 1}),
              HasSubstr("limit on shared memory"));

  const auto greedy = emulator::MakeDevice({.built_for_sm90a = false});
  greedy->AllowSharedMemory({.name = "Greedy"}, kPortableSharedBytes + 1);
  EXPECT_THAT(greedy->Synchronize(), HasSubstr("not every GPU"));

  const auto device = emulator::MakeDevice({});
  device->Launch({.name = "NoOptIn"},
                 {.blocks = 1, .threads = 1, .shared_bytes = kDefaultSharedBytes + 1});
  EXPECT_THAT(device->Synchronize(), HasSubstr("limit on shared memory"));
}

TEST(Emulator, OneStreamsSmallLaunchLeavesAnotherItsSharedMemory) {
  const auto first = emulator::MakeDevice({}), second = emulator::MakeDevice({});
  Stream wide(*first, {}), narrow(*second, {});
  const auto launch = [](Stream& stream, size_t bytes) {
    stream.Launch("Kernel", PartsKernel, {.blocks = 1, .threads = 1, .shared_bytes = bytes},
                  Parts{Nothing, Nothing});
    return stream.gpu().Synchronize();
  };
  EXPECT_EQ(launch(wide, 90 << 10), "");
  EXPECT_EQ(launch(narrow, 50 << 10), "");
  EXPECT_EQ(launch(wide, 90 << 10), "");

  // Asking for less does lower the limit for all.
  second->AllowSharedMemory({.kernel = reinterpret_cast<void (*)()>(PartsKernel)}, 50 << 10);
  EXPECT_THAT(launch(wide, 90 << 10), HasSubstr("limit on shared memory"));
}

TEST(Emulator, OnlyAPrefetchMayComeBeforeTheWaitForEarlierKernels) {
  const auto prefetches = [](uint32_t* words) { Prefetch(words, 16); };
  const auto prefetches_beyond = [](uint32_t* words) { Prefetch(words + kWords - 4, 32); };
  const auto copies = [](uint32_t* words) { CopyAsync(SharedMemory<Chunk>(), words, true); };
  EXPECT_EQ(RunParts({prefetches, copies}).failure, "");
  EXPECT_THAT(RunParts({prefetches_beyond, Nothing}).failure, HasSubstr("a prefetch outside"));
  EXPECT_THAT(RunParts({copies, Nothing}).failure, HasSubstr("cp.async before AwaitEarlier"));
  EXPECT_THAT(RunParts({Nothing, nullptr}).failure, HasSubstr("returned without AwaitEarlier"));
}

TEST(EmulatorDeathTest, AnyThreadsLoadOrStoreBeforeTheWaitForEarlierKernelsCrashes) {
  const auto loads = [](uint32_t* words) {
    if (Thread() == 40) *SharedMemory<uint32_t>() = words[0];
  };
  const auto stores = [](uint32_t* words) {
    if (Thread() == 3) words[0] = 1;
  };
  EXPECT_EQ(RunParts({Nothing, loads}).failure + RunParts({Nothing, stores}).failure, "");
  EXPECT_DEATH(RunParts({loads, Nothing}), "");
  EXPECT_DEATH(RunParts({stores, Nothing}), "");
}

TEST(EmulatorDeathTest, AnEarlyLoadMayComeBeforeTheWaitAndLetsNoOtherThrough) {
  const auto early = [](uint32_t* words) { *SharedMemory<uint32_t>() = LoadEarly(words); };
  const auto both = [](uint32_t* words) { words[1] = LoadEarly(words); };
  EXPECT_EQ(RunParts({early, early}).failure, "");
  EXPECT_DEATH(RunParts({both, Nothing}), "");
}

TEST(Emulator, ManyExportsKeepTheirBytesAndOneDescriptor) {
  const auto open_files = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  };
  const auto device = emulator::MakeDevice({});
  std::array<uint32_t, 100> words{};
  std::iota(words.begin(), words.end(), 1);
  const auto before = open_files();
  std::vector<std::string> handles;
  handles.reserve(words.size());
  for (const uint32_t& word : words) handles.push_back(device->ExportMemory(&word, 4).handle);
  EXPECT_LE(open_files(), before + 1);

  std::array<uint32_t, 100> read{};
  for (size_t i = 0; i < handles.size(); ++i) {
    const IpcMemory opened = device->OpenMemory(handles[i]);
    ASSERT_EQ(opened.bytes, 4);
    device->CopyToHost(&read[i], opened.base, 4);
    device->CloseMemory(opened.base);
  }
  EXPECT_EQ(read, words);
  EXPECT_EQ(device->OpenMemory(std::string(kIpcHandleBytes, '\0')).error,
            "invalid resource handle");
}

TEST(EmulatorDeathTest, StrayAndMisalignedAccessesCrash) {
  EXPECT_DEATH(RunKernel([](uint32_t* words) { words[16] = 0; }), "");
  EXPECT_DEATH(RunKernel([](uint32_t*) { SharedMemory<uint32_t>()[16] = 0; }), "");
  EXPECT_DEATH(RunKernel([](uint32_t* words) {
                 *reinterpret_cast<Chunk*>(words + 1) = *SharedMemory<Chunk>();
               }),
               "");
}

TEST(EmulatorDeathTest, HostCodeCannotTouchDeviceMemory) {
  const auto device = emulator::MakeDevice({});
  auto* word = static_cast<uint32_t*>(device->Allocate(sizeof(uint32_t)));
  uint32_t host = 0;
  device->CopyToHost(&host, word, sizeof(host));
  ASSERT_EQ(device->Synchronize(), "");
  EXPECT_DEATH(host = *static_cast<volatile uint32_t*>(word), "");
}

}  // namespace
}  // namespace lockstep::cuda
