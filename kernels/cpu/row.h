// Reads and writes a row of either type and any length, a vector at a time.
#pragma once

#include <cmath>

#include "kernels/cpu/vector_math.h"
#include "kernels/views.h"

LS_BEGIN_TARGET

// Calls body(i, n) for runs of n <= kLanes elements that cover [0, count).
template <typename Body>
LS_INLINE void ForEachVector(int count, const Body& body) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

// Touches no memory beyond the elements that it is asked for.
class Row {
 public:
  Row(const Matrix& matrix, int64_t row, int first_col = 0)
      : data_(matrix.Address(row, first_col)), dtype_(matrix.dtype) {}
  explicit Row(const float* data) : data_(const_cast<float*>(data)), dtype_(DType::kF32) {}

  // Elements i to i + n, then zeros.
  LS_INLINE Vec Get(int i, int n) const {
    if (n < kLanes) return GetFew(*this, i, n);
    return dtype_ == DType::kBf16 ? Load(static_cast<const Bf16*>(data_) + i)
                                  : Load(static_cast<const float*>(data_) + i);
  }

  // Stores B(values) in elements i to i + n.
  LS_INLINE void Set(int i, int n, Vec values) const {
    if (n < kLanes) {
      SetFew(*this, i, n, values);
    } else if (dtype_ == DType::kBf16) {
      Store(RoundTo(DType::kBf16, values), static_cast<Bf16*>(data_) + i);
    } else {
      Store(values, static_cast<float*>(data_) + i);
    }
  }

 private:
  // These take a copy, so that the caller's row can stay in registers.
  [[gnu::noinline]] static Vec GetFew(Row row, int i, int n) {
    const Matrix view = Matrix::Dense(row.data_, row.dtype_, 1, i + n);
    float lanes[kLanes] = {};
    for (int lane = 0; lane < n; ++lane) lanes[lane] = view.Get(0, i + lane);
    return Load(lanes);
  }
  [[gnu::noinline]] static void SetFew(Row row, int i, int n, Vec values) {
    const Matrix view = Matrix::Dense(row.data_, row.dtype_, 1, i + n);
    float lanes[kLanes];
    Store(values, lanes);
    for (int lane = 0; lane < n; ++lane) view.Set(0, i + lane, lanes[lane]);
  }

  void* data_;
  DType dtype_;
};

inline void Convert(Row from, Row to, int count) {
  ForEachVector(count, [=](int i, int n) { to.Set(i, n, from.Get(i, n)); });
}

// A warp sum of fused multiply-adds.
LS_INLINE float WarpDot(Row a, Row b, int count) {
  return WarpSum(count,
                 [=](int i, int n, Vec sums) { return MulAdd(a.Get(i, n), b.Get(i, n), sums); });
}

// 1 / sqrt(mean(x^2) + epsilon). values(i, n) gives elements i to i + n of x, then zeros.
template <typename Values>
LS_INLINE float InverseRms(int count, float epsilon, const Values& values) {
  const float squares = WarpSum(count, [&](int i, int n, Vec sums) {
    const Vec x = values(i, n);
    return MulAdd(x, x, sums);
  });
  return 1.0f / sqrtf(squares / static_cast<float>(count) + epsilon);
}

LS_END_TARGET
