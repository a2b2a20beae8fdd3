// The two ways in which the contract adds floats, and its one way to rank them.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/reference/tensor_core.h"

namespace lockstep::reference {

// start + a . b, upward from element 0. `a` and `b` hold `count` elements of type `dtype`.
inline float Dot(Arithmetic arithmetic, DType dtype, const void* a, const void* b, int count,
                 float start) {
  const auto chain = [&]<typename T>(const T* x, const T* y) {
    float sum = start;
    for (int i = 0; i < count; ++i) sum = fmaf(ToFloat(x[i]), ToFloat(y[i]), sum);
    return sum;
  };
  if (dtype == DType::kF32) {
    return chain(static_cast<const float*>(a), static_cast<const float*>(b));
  }
  if (arithmetic == Arithmetic::kFma) {
    return chain(static_cast<const Bf16*>(a), static_cast<const Bf16*>(b));
  }
  const TensorCore& core =
      arithmetic == Arithmetic::kHopper ? kHopperTensorCore : kAmpereTensorCore;
  return core.Dot(static_cast<const uint16_t*>(a), static_cast<const uint16_t*>(b), count, start);
}

// The warp sum of numerics.h. `add(i, partial)` returns the partial sum with term i added.
template <typename AddTerm>
float WarpSum(int count, AddTerm add) {
  float total = 0;
  for (int chunk = 0; chunk < count; chunk += kSumChunk) {
    std::array<float, kSumLanes> lanes{};
    for (int i = chunk; i < std::min(count, chunk + kSumChunk); ++i) {
      lanes[i % kSumLanes] = add(i, lanes[i % kSumLanes]);
    }
    for (int distance = kSumLanes / 2; distance > 0; distance /= 2) {
      for (int lane = 0; lane < distance; ++lane) lanes[lane] += lanes[lane + distance];
    }
    total += lanes[0];
  }
  return total;
}

inline float InverseRms(std::span<const float> x, float epsilon) {
  const int count = static_cast<int>(x.size());
  const float squares = WarpSum(count, [&](int i, float sum) { return fmaf(x[i], x[i], sum); });
  return 1.0f / sqrtf(squares / static_cast<float>(count) + epsilon);
}

// The indices of `values`, greatest first. Ties go to the lower index.
inline std::vector<int> Ranking(std::span<const float> values) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return OrderKey(values[a]) > OrderKey(values[b]); });
  return order;
}

inline std::vector<float> RowOf(const Matrix& matrix, int row) {
  std::vector<float> values(matrix.cols);
  for (int col = 0; col < matrix.cols; ++col) values[col] = matrix.Get(row, col);
  return values;
}

}  // namespace lockstep::reference
