// The device's XXH3 against the library's, and its check for NaN and infinity.

#include "runtime/weights/device_digest.h"

#include <gtest/gtest.h>

#include <cstring>
#include <numeric>

#include "base/hash.h"
#include "kernels/backend.h"
#include "kernels/cuda/device_backend.h"
#include "runtime/weights/stored_type.h"
#include "tests/cuda_emulator/emulator.h"

namespace lockstep {
namespace {

using enum StoredType;

// Some floats of a buffer.
struct FloatRange {
  int64_t offset = 0;
  int count = 0;
  StoredType type = kBf16;
  DType served = DType::kBf16;
};

// Without bit 6 in any byte, a number of any type is finite.
std::vector<std::byte> FiniteBytes(size_t count) {
  std::vector<std::byte> bytes(count);
  for (size_t i = 0; i < count; ++i) bytes[i] = static_cast<std::byte>(UniformNoise::Mix(i) & 0xbf);
  return bytes;
}

std::vector<MatrixDigest> HostDigests(std::span<const std::byte> bytes,
                                      std::span<const FloatRange> ranges) {
  std::vector<MatrixDigest> digests;
  for (const auto& [offset, count, type, served] : ranges) {
    std::vector<std::byte> values(count * SizeOf(served));
    Convert(type, &bytes[offset], Matrix::Dense(values.data(), served, 1, count));
    Hasher hasher;
    hasher.Add(values);
    digests.push_back({hasher.Digest(), true});
  }
  return digests;
}

absl::StatusOr<std::vector<MatrixDigest>> DeviceDigests(std::span<const std::byte> bytes,
                                                        std::span<const FloatRange> ranges,
                                                        const emulator::Options& options = {}) {
  const auto backend = cuda::MakeBackend(emulator::MakeDevice(options)).value();
  const Buffer memory = backend->device().Allocate(bytes.size()).value();
  backend->device().Upload(memory.get(), bytes.data(), bytes.size());
  std::vector<StoredMatrix> matrices;
  for (const auto& [offset, count, type, served] : ranges) {
    matrices.push_back({static_cast<std::byte*>(memory.get()) + offset, type, served, 1, count});
  }
  return DigestOnDevice(backend->device(), backend->interconnect().value()->copier(), matrices);
}

void ExpectTheLibrarysDigests(std::span<const FloatRange> ranges,
                              const emulator::Options& options = {}) {
  const std::vector<std::byte> bytes = FiniteBytes(1 << 20);
  const std::vector<MatrixDigest> expected = HostDigests(bytes, ranges);
  const std::vector<MatrixDigest> digests = DeviceDigests(bytes, ranges, options).value();
  for (size_t i = 0; i < ranges.size(); ++i) {
    EXPECT_TRUE(digests[i] == expected[i]) << ranges[i].count << " at " << ranges[i].offset;
  }
}

TEST(DeviceDigest, IsTheLibrarysAtEveryLengthOfUpToThreeBlocks) {
  std::vector<FloatRange> ranges;
  for (int count = 1; count <= 1540; ++count) ranges.push_back({16 * count, count});
  emulator::Options options;
  options.gpu.memory = 64 << 20;  // so that the workspace takes them in several launches
  ExpectTheLibrarysDigests(ranges, options);
}

TEST(DeviceDigest, IsTheLibrarysAroundTheEndsOfRoundsInEveryOrder) {
  std::vector<FloatRange> ranges;
  for (const int kibibytes : {63, 64, 65, 127, 128, 129, 192, 500}) {
    for (const int more : {-33, -32, -1, 0, 1, 32, 33}) {
      ranges.push_back({0, 512 * kibibytes + more});
    }
  }
  for (const auto order :
       {emulator::Order::kForward, emulator::Order::kBackward, emulator::Order::kRandom}) {
    ExpectTheLibrarysDigests(ranges, {.order = order});
  }
}

TEST(DeviceDigest, IsThatOfTheServedValuesAtEveryAlignment) {
  std::vector<FloatRange> ranges;
  for (const StoredType type : {kBf16, kF16, kF32}) {
    for (const DType served : {DType::kBf16, DType::kF32}) {
      for (int offset = 0; offset <= 16; ++offset) {
        for (const int count : {60, 61, 120, 121, 1024, 1301}) {
          ranges.push_back({offset, count, type, served});
        }
      }
    }
  }
  ExpectTheLibrarysDigests(ranges);
}

TEST(DeviceDigest, TakesAnyBytesAsBf16WithoutChangingThem) {
  std::vector<std::byte> bytes = FiniteBytes(3000);
  for (size_t i = 0; i < bytes.size(); i += 3) bytes[i] = std::byte{0xff};  // many kinds of NaN
  for (const int offset : {0, 1, 2}) {
    const FloatRange ranges[] = {{offset, 1400}};
    Hasher hasher;
    hasher.Add(std::span(bytes).subspan(offset, 2800));
    EXPECT_EQ(DeviceDigests(bytes, ranges).value()[0].digest, hasher.Digest()) << offset;
  }
}

// Range i has `bits` at element i, and a value just short of the limit everywhere else.
template <typename Bits>
void ExpectFoundEverywhere(StoredType type, DType served, Bits largest, Bits bits) {
  for (const int count : {50, 601}) {
    constexpr int kStride = 608;
    std::vector<Bits> values((count + 1) * kStride, largest);
    std::vector<FloatRange> ranges;
    for (int i = 0; i <= count; ++i) {
      values[i * kStride + i] = bits;
      ranges.push_back({i * kStride * int64_t{sizeof(Bits)}, count, type, served});
    }
    const auto digests = DeviceDigests(std::as_bytes(std::span(values)), ranges).value();
    for (int i = 0; i <= count; ++i) EXPECT_EQ(digests[i].finite, i == count) << i;
  }
}

TEST(DeviceDigest, FindsOneValueThatIsNotFiniteWhereverItIs) {
  ExpectFoundEverywhere<uint16_t>(kBf16, DType::kBf16, 0xff7f, 0x7f80);
  ExpectFoundEverywhere<uint16_t>(kF16, DType::kBf16, 0x7bff, 0xfc01);
  ExpectFoundEverywhere<uint32_t>(kF32, DType::kBf16, 0x7f7f7fff, 0xff7f8000);
  ExpectFoundEverywhere<uint32_t>(kF32, DType::kF32, 0xff7fffff, 0xffffffff);
}

TEST(DeviceDigest, NeedsEachOfItsBarriers) {
  std::vector<std::byte> bytes = FiniteBytes(200 << 10);
  const FloatRange ranges[] = {{0, 100 << 10}, {0, 100}};
  bytes[150] = std::byte{0x80};
  bytes[151] = std::byte{0x7f};
  emulator::Trace trace;
  const auto expected = DeviceDigests(bytes, ranges, {.trace = &trace});
  ASSERT_EQ(trace.barriers.size(), 3);
  for (const emulator::Site& site : trace.barriers) {
    const auto differs = [&](emulator::Order order) {
      return DeviceDigests(bytes, ranges, {.order = order, .dropped = site}) != expected;
    };
    EXPECT_TRUE(differs(emulator::Order::kForward) || differs(emulator::Order::kBackward))
        << site.line;
  }
}

}  // namespace
}  // namespace lockstep
