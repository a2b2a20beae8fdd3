// Carves many arrays from one allocation.
#pragma once

#include "base/status.h"
#include "kernels/device.h"

namespace lockstep {

class Arena {
 public:
  // Calls `lay_out(arena)` twice: to measure, with pointers that lead nowhere, and then for real.
  // `what` names the memory if there is not enough of it.
  template <typename LayOut>
  static absl::StatusOr<Arena> Make(Device& device, const char* what, LayOut lay_out) {
    Arena arena;
    lay_out(arena);
    absl::StatusOr<Buffer> buffer = device.Allocate(std::exchange(arena.used_, 0));
    LS_RETURN_IF_ERROR(WithContext(buffer.status(), what));
    arena.buffer_ = *std::move(buffer);
    lay_out(arena);
    return arena;
  }

  void* Bytes(size_t count) {
    void* first = buffer_ != nullptr ? static_cast<char*>(buffer_.get()) + used_ : nullptr;
    used_ += (count + kAlignment - 1) / kAlignment * kAlignment;
    return first;
  }

  template <typename T>
  T* Array(int64_t count) {
    return static_cast<T*>(Bytes(count * sizeof(T)));
  }

  Matrix Rows(int rows, int cols, DType dtype) {
    return Matrix::Dense(Bytes(static_cast<size_t>(rows) * cols * SizeOf(dtype)), dtype, rows,
                         cols);
  }

  void* data() const { return buffer_.get(); }
  size_t size() const { return used_; }

 private:
  static constexpr size_t kAlignment = 256;

  Buffer buffer_;
  size_t used_ = 0;
};

}  // namespace lockstep
