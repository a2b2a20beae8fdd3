#include "runtime/weights/copier_check.h"

#include <algorithm>
#include <vector>

#include "runtime/weights/device_loader.h"
#include "runtime/weights/table_builder.h"

namespace lockstep {
namespace {

struct CopierCase {
  Slot slot;
  StoredType type = StoredType::kBf16;
  StoredType scale_type = StoredType::kF32;
  int offset = 0;  // of its values and its scales, in the noise
};

constexpr int kTrialCols = 96;
constexpr int kTrialNoiseBytes = 160 << 10;

std::vector<CopierCase> CopierCases(const WeightPacker& packer, Arena& arena) {
  using enum StoredType;
  TableBuilder add(DType::kBf16, packer, arena);
  const auto matrix = [&](int rows, Quantization stored = {}, bool kept = false) {
    return Slot{.rows = rows,
                .cols = kTrialCols,
                .weight = add.NewWeight(1, rows, kTrialCols, kept ? stored : Quantization()),
                .stored = stored};
  };
  const auto array = [&](int size, DType rounding) {
    return Slot{.role = Slot::Role::kArray,
                .rows = 1,
                .cols = size,
                .rounding = rounding,
                .array = arena.Array<float>(size),
                .zero_centered = rounding == DType::kBf16};
  };
  const Quantization fp8{Encoding::kE4m3, 16, 64}, mxfp4{Encoding::kE2m1, 1, kMxBlock};
  Slot interleaved = matrix(32);
  interleaved.runs = {{1, 0}, {1, 16}};
  interleaved.floats_are_transposed = true;
  const Slot heads{.rows = 64,
                   .cols = kTrialCols,
                   .weight = add.NewWeight(2, 16, kTrialCols),
                   .group_rows = 32,
                   .transposed = add.NewWeight(2, kTrialCols, 16)};
  return {{matrix(700)},  // over two rounds of the hash
          {matrix(40), kF32},
          {matrix(40), kF16, kF32, 1},
          {matrix(40, fp8), kE4m3},
          {matrix(40, fp8, true), kE4m3, kBf16, 3},
          {matrix(40, mxfp4, true), kU8, kE8m0},
          {interleaved},
          {heads},
          {array(33, DType::kBf16), kF32},
          {array(301, DType::kF32), kBf16, kF32, 2}};
}

// Without this bit in any byte, a number of any type is finite, and so is the product of two.
std::vector<std::byte> FiniteNoise() {
  std::vector<std::byte> noise(kTrialNoiseBytes);
  for (size_t i = 0; i < noise.size(); ++i) {
    noise[i] = static_cast<std::byte>(UniformNoise::Mix(i) & ~uint64_t{0x40});
  }
  return noise;
}

absl::Status WriteOnHost(WeightStore& store, int index, const CopierCase& one,
                         std::span<const std::byte> noise) {
  const std::byte* bytes = &noise[one.offset];
  std::vector<float> scales(HoldsCodes(one.type) ? one.slot.scale_count() : 0);
  Convert(one.scale_type, bytes,
          Matrix::Dense(scales.data(), DType::kF32, 1, static_cast<int>(scales.size())));
  const auto read = [&](int64_t offset, std::span<std::byte> out) {
    std::copy_n(bytes + offset, out.size(), out.begin());
    return absl::OkStatus();
  };
  return store.Write(index, {one.type, scales, read}, /*digests=*/true);
}

// It leaves zeros in their place.
absl::StatusOr<std::vector<std::byte>> TakeWeights(Device& device, const WeightStore& store) {
  std::vector<std::byte> bytes(store.bytes());
  device.Download(bytes.data(), store.data(), bytes.size());
  device.Upload(store.data(), std::vector<std::byte>(bytes.size()).data(), bytes.size());
  LS_RETURN_IF_ERROR(device.Synchronize());
  return bytes;
}

}  // namespace

absl::StatusOr<bool> CopierEqualsHost(Device& device, WeightPacker& packer, WeightCopier& copier) {
  std::vector<CopierCase> cases;
  const auto lay_out = [&](Arena& arena) {
    TensorTable table;
    cases = CopierCases(packer, arena);
    for (const CopierCase& one : cases) table.slots.push_back(one.slot);
    return table;
  };
  LS_ASSIGN_OR_RETURN(const auto store, WeightStore::Make(device, packer, {}, lay_out));
  const std::vector<std::byte> noise = FiniteNoise();
  LS_ASSIGN_OR_RETURN(const Buffer given, device.Allocate(noise.size()));
  device.Upload(given.get(), noise.data(), noise.size());
  LS_RETURN_IF_ERROR(TakeWeights(device, *store).status());

  DeviceLoader loader(device, copier, *store);
  std::vector<ResidentRead> reads;
  std::vector<MatrixDigest> expected_digests;
  WeightCopies copies;
  for (int index = 0; index < std::ssize(cases); ++index) {
    const CopierCase& one = cases[index];
    LS_RETURN_IF_ERROR(WriteOnHost(*store, index, one, noise));
    expected_digests.push_back({*store->digest(index), /*finite=*/true});
    const std::byte* bytes = static_cast<std::byte*>(given.get()) + one.offset;
    reads.push_back(
        {{.slot = index, .values = {one.type}, .scales = {one.scale_type}}, bytes, bytes});
    loader.AddCopies(reads.back(), copies);
  }
  LS_ASSIGN_OR_RETURN(const std::vector<std::byte> expected, TakeWeights(device, *store));
  loader.Copy(copies);
  LS_ASSIGN_OR_RETURN(const std::vector<MatrixDigest> digests, loader.Digest(reads));
  LS_ASSIGN_OR_RETURN(const std::vector<std::byte> weights, TakeWeights(device, *store));
  return digests == expected_digests && weights == expected;
}

}  // namespace lockstep
