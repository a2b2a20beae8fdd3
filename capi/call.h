#pragma once

#include <string>

#include "base/status.h"
#include "capi/internal.h"

namespace lockstep::capi {

// Turns C's arguments into the op's, and keeps the first thing that is wrong with them.
class Call {
 public:
  Call(lockstep_device* device, const char* op) : device_(*device), op_(op) {}

  const ShapeLimits& limits() const { return device_.limits; }

  void Require(bool holds, const std::string& otherwise) {
    if (!holds) status_.Update(Invalid("%s: %s", op_, otherwise));
  }

  DType Type(int32_t dtype) {
    Require(dtype == LOCKSTEP_BF16 || dtype == LOCKSTEP_F32, "a type is neither bf16 nor fp32");
    return dtype == LOCKSTEP_BF16 ? DType::kBf16 : DType::kF32;
  }

  // Of any width.
  Matrix Logits(const lockstep_matrix& m) {
    Require(m.rows >= 0 && m.cols > 0 && (m.stride >= m.cols || m.rows <= 1),
            "a matrix has a negative size, no columns, or rows that overlap");
    return {m.data, Type(m.dtype), m.rows, m.cols, m.stride};
  }

  Matrix Activation(const lockstep_matrix& m) {
    RequireVectors(m.data, m.cols, m.stride);
    return Logits(m);
  }

  Weight Plain(const lockstep_weight& w) {
    RequireVectors(w.data, w.cols, w.cols);
    return {w.data, Type(w.dtype), w.groups, w.rows, w.cols, int64_t{w.rows} * w.cols};
  }

  void RequireShape(const Matrix& a, const Matrix& b) {
    Require(a.rows == b.rows && a.cols == b.cols, "two matrices differ in shape");
  }

  void RequireAlike(const Matrix& a, const Matrix& b) {
    RequireShape(a, b);
    Require(a.dtype == b.dtype, "two matrices differ in type");
  }

  void RequireHeads(const Matrix& m, int head_dim) {
    Require(head_dim > 0 && m.cols % head_dim == 0, "the head size does not divide the width");
    RequireVectors(m.data, head_dim, m.stride);
  }

  void RequireKernel(bool exists, const char* what, int size) {
    if (!exists) Require(false, absl::StrCat("this device has no kernel for ", what, " of ", size));
  }

  void RequireVectors(const void* data, int width, int64_t stride) {
    const int multiple = device_.limits.width_multiple;
    if (multiple == 1) return;
    if (width % multiple != 0 || stride % multiple != 0) {
      Require(false, absl::StrCat("this device needs widths that are multiples of ", multiple,
                                  ", and one is ", width));
    }
    Require(reinterpret_cast<uintptr_t>(data) % LOCKSTEP_ALIGNMENT == 0, "a matrix is not aligned");
  }

  template <typename Args>
  int Run(void (Ops::*op)(const Args&), const Args& args) {
    return Guard([&]() -> absl::Status {
      LS_RETURN_IF_ERROR(status_);
      const MutexLock lock(device_.mutex);
      (device_.backend->ops().*op)(args);
      return device_.backend->device().Fault();
    });
  }

 private:
  lockstep_device& device_;
  const char* op_;
  absl::Status status_;
};

}  // namespace lockstep::capi
