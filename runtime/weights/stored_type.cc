#include "runtime/weights/stored_type.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace lockstep {
namespace {

// In the order of StoredType.
constexpr std::string_view kSpellings[] = {"BF16",    "F16",     "F32", "I32", "I64",
                                           "F8_E4M3", "F8_E8M0", "I8",  "U8"};

template <typename Stored, typename Load>
void ConvertEach(const std::byte* from, Load load, const Matrix& to) {
  for (int row = 0; row < to.rows; ++row) {
    for (int col = 0; col < to.cols; ++col, from += sizeof(Stored)) {
      Stored stored;
      std::memcpy(&stored, from, sizeof(stored));
      to.Set(row, col, load(stored));
    }
  }
}

// Looking a code up in its block's table is several times faster than working its value out.
template <size_t kCodes>
std::array<Bf16, kCodes> ValuesOf(Encoding encoding, float scale) {
  std::array<Bf16, kCodes> values;
  for (size_t i = 0; i < kCodes; ++i) {
    const auto code = static_cast<uint8_t>(i);
    values[i] = Dequantize(encoding, &code, 0, scale);
  }
  return values;
}

void Put(Bf16& to, Bf16 value) { to = value; }
void Put(float& to, Bf16 value) { to = ToFloat(value); }

template <typename Value>
void ConvertE4m3(const QuantizedRows& from, const Matrix& to) {
  const Quantization& blocks = from.quantization;
  const int64_t across = blocks.ScaleCols(to.cols);
  for (int top = 0, bottom = 0; top < to.rows; top = bottom) {
    const int band = (from.first_row + top) / blocks.block_rows;
    bottom = std::min(to.rows, (band + 1) * blocks.block_rows - from.first_row);
    for (int block = 0; block < across; ++block) {
      const auto values = ValuesOf<256>(Encoding::kE4m3, from.scales[band * across + block]);
      const int left = block * blocks.block_cols;
      const int right = std::min(to.cols, left + blocks.block_cols);
      for (int64_t row = top; row < bottom; ++row) {
        const uint8_t* codes = from.codes + row * to.cols;
        auto* out = static_cast<Value*>(to.Address(row));
        for (int col = left; col < right; ++col) Put(out[col], values[codes[col]]);
      }
    }
  }
}

template <typename Value>
void ConvertE2m1(const QuantizedRows& from, const Matrix& to) {
  static const auto kByExponent = [] {
    std::array<std::array<Bf16, 16>, 256> tables;
    for (int i = 0; i < 256; ++i) tables[i] = ValuesOf<16>(Encoding::kE2m1, E8m0ToFloat(i));
    return tables;
  }();
  const uint8_t* codes = from.codes;
  const float* scale = &from.scales[int64_t{from.first_row} * (to.cols / kMxBlock)];
  for (int row = 0; row < to.rows; ++row) {
    auto* out = static_cast<Value*>(to.Address(row));
    for (int left = 0; left < to.cols; left += kMxBlock) {
      const auto& values = kByExponent[BitsOf(*scale++) >> 23];
      for (int pair = 0; pair < kMxBlock / 2; ++pair, ++codes) {
        Put(*out++, values[*codes & 15]);
        Put(*out++, values[*codes >> 4]);
      }
    }
  }
}

}  // namespace

std::optional<StoredType> ParseStoredType(std::string_view name) {
  const auto* found = std::ranges::find(kSpellings, name);
  if (found == std::end(kSpellings)) return std::nullopt;
  return static_cast<StoredType>(found - kSpellings);
}

void Convert(StoredType type, const std::byte* from, const Matrix& to) {
  switch (type) {
    case StoredType::kBf16:
      return ConvertEach<Bf16>(from, [](Bf16 x) { return ToFloat(x); }, to);
    case StoredType::kF16:
      return ConvertEach<uint16_t>(from, HalfToFloat, to);
    case StoredType::kF32:
      return ConvertEach<float>(from, [](float x) { return x; }, to);
    case StoredType::kI32:
      return ConvertEach<int32_t>(from, [](int32_t x) { return static_cast<float>(x); }, to);
    case StoredType::kI64:
      return ConvertEach<int64_t>(from, [](int64_t x) { return static_cast<float>(x); }, to);
    default:
      return ConvertEach<uint8_t>(from, E8m0ToFloat, to);
  }
}

void Convert(const QuantizedRows& from, const Matrix& to) {
  const bool fp32 = to.dtype == DType::kF32;
  if (from.quantization.encoding == Encoding::kE4m3) {
    return fp32 ? ConvertE4m3<float>(from, to) : ConvertE4m3<Bf16>(from, to);
  }
  return fp32 ? ConvertE2m1<float>(from, to) : ConvertE2m1<Bf16>(from, to);
}

}  // namespace lockstep
