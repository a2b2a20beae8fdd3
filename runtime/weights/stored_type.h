// The types in which weights may arrive, and the values that their bytes stand for.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "kernels/stored_matrix.h"

namespace lockstep {

// From safetensors' spelling.
std::optional<StoredType> ParseStoredType(std::string_view name);

// Rounds to the type of `to`, to nearest even. Single bytes are taken for E8M0 scales.
void Convert(StoredType type, const std::byte* from, const Matrix& to);

// Some rows of a quantised matrix, with the scales of all of it.
struct QuantizedRows {
  Quantization quantization;
  int first_row = 0;
  const uint8_t* codes = nullptr;
  std::span<const float> scales;
};

// Gives the values of Dequantize, which are upcast exactly if `to` is fp32.
void Convert(const QuantizedRows& from, const Matrix& to);

}  // namespace lockstep
