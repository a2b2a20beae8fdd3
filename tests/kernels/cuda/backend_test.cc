// The backend's host code, on the emulator.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <thread>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device_backend.h"
#include "kernels/cuda/staging.h"
#include "tests/cuda_emulator/emulator.h"

namespace lockstep {
namespace {

using testing::HasSubstr;

std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

TEST(CudaBackend, SaysThatItIsEmulated) {
  EXPECT_EQ(MakeCudaBackend().value()->device().Description(), "emulated GPU, sm_90, 4 SMs");
}

TEST(CudaBackend, RefusesAGpuWithoutBf16TensorCores) {
  const auto backend = cuda::MakeBackend(emulator::MakeDevice({.gpu = {"T4", 7, 5, 40, 1 << 30}}));
  EXPECT_THAT(MessageOf(backend.status()), HasSubstr("T4 has compute capability 7.5"));
}

TEST(CudaBackend, StaysUsableWhenMemoryRunsOut) {
  const auto backend = MakeCudaBackend().value();
  const size_t free = backend->device().Memory()->free;
  Buffer all = backend->device().Allocate(free).value();
  EXPECT_EQ(backend->device().Allocate(1).status().code(), absl::StatusCode::kResourceExhausted);
  all.reset();
  EXPECT_EQ(backend->device().Memory()->free, free);
  EXPECT_EQ(backend->device().Synchronize(), absl::OkStatus());
}

TEST(CudaBackend, CopiesThatLapTheStagingRingArriveWhole) {
  const auto backend = MakeCudaBackend().value();
  std::vector<uint32_t> sent(cuda::Staging::kBytes / sizeof(uint32_t) * 3 / 2 + 5);
  std::iota(sent.begin(), sent.end(), 0);
  const size_t bytes = sent.size() * sizeof(uint32_t);
  const Buffer device = backend->device().Allocate(bytes).value();

  std::vector<uint32_t> host = sent;
  backend->device().Upload(device.get(), host.data(), bytes);
  std::fill(host.begin(), host.end(), 0);
  backend->device().Download(host.data(), device.get(), bytes);
  ASSERT_EQ(backend->device().Synchronize(), absl::OkStatus());
  EXPECT_TRUE(host == sent);
}

TEST(CudaBackend, CopiesKeepTheirPlaceAmongOpsAndDoNotWaitForThem) {
  emulator::Trace trace;
  const auto backend = cuda::MakeBackend(emulator::MakeDevice({.trace = &trace})).value();
  const Buffer device = backend->device().Allocate(16 * sizeof(float)).value();
  const Matrix x = Matrix::Dense(device.get(), DType::kF32, 1, 16);
  std::array<float, 3> results{};
  for (size_t i = 0; i < results.size(); ++i) {
    const std::vector<float> values(16, static_cast<float>(i + 1));
    backend->device().Upload(x.data, values.data(), 16 * sizeof(float));
    backend->ops().Scale({.x = x, .multiplier = 10});
    backend->device().Download(&results[i], x.data, sizeof(float));
  }
  EXPECT_THAT(results, testing::Each(0));

  // Another thread may take over.
  std::thread([&] { EXPECT_EQ(backend->device().Synchronize(), absl::OkStatus()); }).join();
  EXPECT_THAT(results, testing::ElementsAre(10, 20, 30));
  EXPECT_THAT(trace.kernels, testing::ElementsAre("Scale"));
}

TEST(CudaBackend, AFenceWaitsForEarlierWorkAlone) {
  const auto backend = MakeCudaBackend().value();
  const Buffer device = backend->device().Allocate(sizeof(int)).value();
  // More of them than the staging ring has segments.
  std::vector<int> results(3 * cuda::Gpu::kEvents, -1);
  Fence previous = backend->device().Mark();
  for (int i = 0; i < std::ssize(results); ++i) {
    backend->device().Upload(device.get(), &i, sizeof(i));
    backend->device().Download(&results[i], device.get(), sizeof(i));
    ASSERT_EQ(backend->device().Await(std::exchange(previous, backend->device().Mark())),
              absl::OkStatus());
    EXPECT_EQ(std::ranges::count(results, -1), std::ssize(results) - i);
    EXPECT_EQ(std::ranges::max(results), i - 1);
  }
  ASSERT_EQ(backend->device().Synchronize(), absl::OkStatus());
}

TEST(CudaBackend, AGraphRunsOnlyWhenReplayedAndReadsTheMemoryOfThatTime) {
  const auto backend = MakeCudaBackend().value();
  const Buffer device = backend->device().Allocate(sizeof(float)).value();
  const Matrix x = Matrix::Dense(device.get(), DType::kF32, 1, 1);
  float value = 1;
  backend->device().Upload(x.data, &value, sizeof(value));
  const std::function<void()> graph = backend->device().Record([&] {
    backend->ops().Scale({.x = x, .multiplier = 2});
    backend->ops().Scale({.x = x, .multiplier = 3});
  });
  graph();
  backend->ops().Scale({.x = x, .multiplier = 5});
  graph();
  backend->device().Download(&value, x.data, sizeof(value));
  ASSERT_EQ(backend->device().Synchronize(), absl::OkStatus());
  EXPECT_EQ(value, 180);

  backend->device().Record([&] { backend->device().Upload(x.data, &value, sizeof(value)); });
  EXPECT_THAT(MessageOf(backend->device().Synchronize()), HasSubstr("an upload while a graph"));
}

TEST(CudaBackend, WorkOutsideAGraphRunsInItsPlaceAtEachReplay) {
  emulator::Trace trace;
  const auto backend = cuda::MakeBackend(emulator::MakeDevice({.trace = &trace})).value();
  Device& device = backend->device();
  const Buffer memory = device.Allocate(sizeof(float)).value();
  const Matrix x = Matrix::Dense(memory.get(), DType::kF32, 1, 1);
  float value = 1;
  Fence downloaded = 0;
  std::vector<float> seen;
  const auto ask = [&] {
    device.Download(&value, x.data, sizeof(value));
    downloaded = device.Mark();
  };
  const auto read = [&] {
    EXPECT_EQ(device.Await(downloaded), absl::OkStatus());
    seen.push_back(value);
    backend->ops().Scale({.x = x, .multiplier = 5});
  };
  const auto ops = [&] {
    backend->ops().Scale({.x = x, .multiplier = 2});
    device.OutsideGraph(ask);
    backend->ops().Scale({.x = x, .multiplier = 3});
    device.OutsideGraph(read);
  };
  device.ProfileKernels();
  device.Upload(x.data, &value, sizeof(value));
  const std::function<void()> graph = device.Record(ops);
  EXPECT_THAT(seen, testing::IsEmpty());
  EXPECT_THAT(trace.graphs, testing::ElementsAre(1, 1, 0));
  graph();
  ops();
  graph();
  ASSERT_EQ(device.Synchronize(), absl::OkStatus());
  EXPECT_THAT(seen, testing::ElementsAre(2, 60, 1800));
  EXPECT_EQ(device.ProfiledKernels().at("Scale").launches, 9);
}

TEST(CudaBackend, ARecordingInPiecesIsEmptyWhenMemoryIsShort) {
  const auto backend = cuda::MakeBackend(emulator::MakeDevice({.room_for_graphs = false})).value();
  Device& device = backend->device();
  int runs = 0;
  const auto ops = [&] { device.OutsideGraph([&] { ++runs; }); };
  EXPECT_FALSE(device.Record(ops));
  ops();
  EXPECT_EQ(runs, 1);
  EXPECT_EQ(device.Synchronize(), absl::OkStatus());
}

TEST(CudaBackend, AProfileCountsEachRunOfEachKernelInGraphsToo) {
  const auto clock = [](std::string_view kernel, const cuda::LaunchShape&) {
    return kernel == "Scale" ? 0.25 : 2.0;
  };
  const auto backend = cuda::MakeBackend(emulator::MakeDevice({.clock = clock})).value();
  const Buffer device = backend->device().Allocate(4096).value();
  const Matrix x = Matrix::Dense(device.get(), DType::kBf16, 48, 16);
  backend->ops().Scale({.x = x});
  EXPECT_THAT(backend->device().ProfiledKernels(), testing::IsEmpty());

  backend->device().ProfileKernels();
  backend->ops().Scale({.x = x});
  const std::function<void()> graph = backend->device().Record([&] {
    backend->ops().MatMul({.x = x.Rows(16, 1),
                           .weight = {.data = x.data, .rows = 16, .cols = 16},
                           .out = x.Rows(32, 1)});
    backend->ops().Scale({.x = x});
  });
  for (int replay = 0; replay < 3; ++replay) graph();
  backend->ops().Scale({.x = x});
  ASSERT_EQ(backend->device().Synchronize(), absl::OkStatus());
  using testing::FieldsAre;
  using testing::Pair;
  EXPECT_THAT(backend->device().ProfiledKernels(),
              testing::ElementsAre(Pair("GemmBf16/16x64 16x16", FieldsAre(3, 6.0)),
                                   Pair("Scale", FieldsAre(5, 1.25))));
}

TEST(CudaBackend, AGraphsSpareExpertRowsDoNotChooseTheTile) {
  const auto kernels_for = [](int expected_rows) {
    emulator::Trace trace;
    const auto backend = cuda::MakeBackend(emulator::MakeDevice({.trace = &trace})).value();
    const int32_t offsets = 0;
    const Matrix rows = Matrix::Dense(nullptr, DType::kBf16, 640, 64);
    backend->device().Record([&] {
      backend->ops().MatMul({.x = rows,
                             .weight = {.groups = 8, .rows = 64, .cols = 64},
                             .groups = {.offsets = &offsets, .expected_rows = expected_rows},
                             .out = rows});
    });
    return trace.kernels;
  };
  EXPECT_THAT(kernels_for(0), testing::ElementsAre("GemmBf16/128x128"));
  EXPECT_THAT(kernels_for(8 * 16), testing::ElementsAre("GemmBf16/32x64"));
  EXPECT_THAT(kernels_for(8 * 8), testing::ElementsAre("GemmBf16/16x64"));
}

TEST(CudaBackend, KeepsReportingItsFirstFailure) {
  const auto backend = MakeCudaBackend().value();
  const Buffer device = backend->device().Allocate(4).value();
  uint64_t too_long = 0;
  backend->device().Upload(device.get(), &too_long, sizeof(too_long));
  EXPECT_THAT(MessageOf(backend->device().Synchronize()), HasSubstr("an upload lies outside"));
  backend->device().Download(&too_long, device.get(), sizeof(too_long));
  EXPECT_THAT(MessageOf(backend->device().Synchronize()), HasSubstr("an upload lies outside"));
}

}  // namespace
}  // namespace lockstep
