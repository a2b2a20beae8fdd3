#include "runtime/weights/finite.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "absl/strings/str_join.h"
#include "base/status.h"

namespace lockstep {
namespace {

// For each type, the bits of the least magnitude that is not finite.
constexpr uint8_t kE4m3Limit = 0x7f;
constexpr uint16_t kF16Limit = 0x7c00;
constexpr uint16_t kBf16Limit = 0x7f80;
constexpr uint32_t kF32Limit = 0x7f800000;
constexpr uint32_t kF32AsBf16Limit = 0x7f7f8000;  // once it is rounded

// No code of either encoding overflows under a scale whose magnitude is below 2^119.
constexpr uint32_t kSafeScaleLimit = (127u + 119) << 23;

// The index of the first float whose magnitude has at least the bits of `limit`.
template <typename Bits>
std::optional<int64_t> FirstToReach(Bits limit, std::span<const std::byte> bytes) {
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() / 2;
  // The sum carries into the sign's place just if the element reaches the limit.
  const auto sum = [&](size_t index) {
    Bits bits;
    std::memcpy(&bits, &bytes[index * sizeof(Bits)], sizeof(Bits));
    return static_cast<Bits>((bits & kMagnitude) + (kMagnitude - limit + 1));
  };
  // This loop has no branch, so that it is vectorised.
  Bits sums = 0;
  const size_t count = bytes.size() / sizeof(Bits);
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) sums |= sum(i);
  if (sums <= kMagnitude) return std::nullopt;
  int64_t first = 0;
  while (sum(first) <= kMagnitude) ++first;
  return first;
}

absl::Status NotFinite(const std::string& name, const std::vector<int64_t>& shape, int64_t element,
                       const std::string& value) {
  std::vector<int64_t> index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; element /= shape[axis]) {
    index[axis] = element % shape[axis];
  }
  return Invalid("%s: element [%s] is %s; weights must be finite", name, absl::StrJoin(index, ", "),
                 value);
}

// `value` is not finite, or will not be in bf16.
std::string DescribeExcess(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value < 0 ? "-infinity" : "infinity";
  return absl::StrFormat("%g, which rounds to infinity in bf16", value);
}

absl::Status CheckFiniteCodes(const LoadPlan::Read& read, const Slot& slot,
                              std::span<const float> scales, int64_t offset,
                              std::span<const std::byte> bytes) {
  const Quantization& blocks = slot.stored;
  const bool e4m3 = blocks.encoding == Encoding::kE4m3;
  const int64_t row_bytes = blocks.CodeBytes(slot.cols), across = blocks.ScaleCols(slot.cols);
  const int64_t top = offset / row_bytes, rows = std::ssize(bytes) / row_bytes;
  const auto scales_of = [&](int64_t row) { return &scales[row / blocks.block_rows * across]; };
  const std::span used(scales_of(top), scales_of(top + rows - 1) + across);
  if (!FirstToReach(kSafeScaleLimit, std::as_bytes(used)) &&
      !(e4m3 && FirstToReach(kE4m3Limit, bytes))) {
    return absl::OkStatus();
  }

  for (int64_t row = 0; row < rows; ++row) {
    const auto* codes = reinterpret_cast<const uint8_t*>(&bytes[row * row_bytes]);
    for (int col = 0; col < slot.cols; ++col) {
      const float scale = scales_of(top + row)[col / blocks.block_cols];
      if (std::isfinite(ToFloat(Dequantize(blocks.encoding, codes, col, scale)))) continue;
      const float code = ToFloat(Dequantize(blocks.encoding, codes, col, 1));
      return NotFinite(
          *read.name, read.values.tensor->shape,
          read.values.offset + offset + row * row_bytes + (e4m3 ? col : col / 2),
          std::isnan(code)
              ? "NaN"
              : absl::StrFormat("%g, which its scale of %g makes infinite", code, scale));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckFiniteScales(const TensorMap& tensors, const LoadPlan::Range& range,
                               std::span<const float> scales) {
  const std::optional<int64_t> first = FirstToReach(kF32Limit, std::as_bytes(scales));
  if (!first) return absl::OkStatus();
  const auto entry =
      std::ranges::find(tensors, range.tensor, [](const auto& each) { return &each.second; });
  return NotFinite(entry->first, range.tensor->shape, range.offset / SizeOf(range.type) + *first,
                   DescribeExcess(scales[*first]));
}

absl::Status CheckFiniteValues(const LoadPlan::Read& read, const Slot& slot,
                               std::span<const float> scales, int64_t offset,
                               std::span<const std::byte> bytes) {
  const StoredType type = read.values.type;
  if (HoldsCodes(type)) return CheckFiniteCodes(read, slot, scales, offset, bytes);
  std::optional<int64_t> first;
  if (type == StoredType::kBf16) first = FirstToReach(kBf16Limit, bytes);
  if (type == StoredType::kF16) first = FirstToReach(kF16Limit, bytes);
  if (type == StoredType::kF32) {
    first = FirstToReach(slot.rounding == DType::kBf16 ? kF32AsBf16Limit : kF32Limit, bytes);
  }
  if (!first) return absl::OkStatus();
  float value = 0;
  Convert(type, &bytes[*first * SizeOf(type)], Matrix::Dense(&value, DType::kF32, 1, 1));
  return NotFinite(*read.name, read.values.tensor->shape,
                   (read.values.offset + offset) / SizeOf(type) + *first, DescribeExcess(value));
}

}  // namespace lockstep
