// Carves many arrays from one allocation.
#pragma once

#include <algorithm>

#include "base/status.h"
#include "kernels/device.h"

namespace lockstep {

class Arena {
 public:
  // Over memory that it does not own. Without any it only measures, and its pointers lead nowhere.
  explicit Arena(void* data = nullptr) : data_(static_cast<char*>(data)) {}

  // Calls `lay_out(arena)` twice: to measure, and then for real.
  // `what` names the memory if there is not enough of it.
  template <typename LayOut>
  static absl::StatusOr<Arena> Make(Device& device, const char* what, LayOut lay_out) {
    Arena arena;
    lay_out(arena);
    absl::StatusOr<Buffer> buffer = device.Allocate(arena.size());
    LS_RETURN_IF_ERROR(WithContext(buffer.status(), what));
    arena = Arena(buffer->get());
    arena.buffer_ = *std::move(buffer);
    lay_out(arena);
    return arena;
  }

  void* Bytes(size_t count) {
    void* first = data_ != nullptr ? data_ + used_ : nullptr;
    used_ += (count + kAlignment - 1) / kAlignment * kAlignment;
    size_ = std::max(size_, used_);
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

  // Later arrays overlay the earlier ones.
  void Rewind() { used_ = 0; }

  void* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  static constexpr size_t kAlignment = 256;

  Buffer buffer_;
  char* data_;
  size_t used_ = 0;
  size_t size_ = 0;
};

}  // namespace lockstep
