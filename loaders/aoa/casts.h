// The three types that a statement can cast between.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace lockstep::aoa {

enum class Float : uint8_t { kF16, kBf16, kF32 };

// To and from safetensors' spelling.
const char* StoredName(Float type);
std::optional<Float> ParseFloat(std::string_view stored_name);

inline bool IsDowncast(std::optional<Float> from, Float to) {
  return to != Float::kF32 && to != from;
}

// Takes `values` through each of `casts`, rounding to nearest even. A NaN keeps its sign and what
// fits of its payload, so an upcast and a downcast back restore every bit.
void Cast(Float from, std::span<const Float> casts, std::vector<std::byte>& values);

}  // namespace lockstep::aoa
