#pragma once

#include <vector>

#include "kernels/cuda/stream.h"
#include "kernels/device.h"

namespace lockstep::cuda {

// The operands of a trial at start-up. They last as long as this does, which must not outlive the
// device or its stream. After a failed allocation, the results point nowhere.
class TrialMemory {
 public:
  TrialMemory(Device& device, Stream& stream) : device_(device), stream_(stream) {}

  // The first failure to allocate.
  const absl::Status& status() const { return status_; }

  // Aligned as the library wants it.
  void* Bytes(size_t bytes);
  template <typename T>
  T* Array(int64_t count) {
    return static_cast<T*>(Bytes(count * sizeof(T)));
  }
  Matrix Rows(int rows, int cols, DType dtype = DType::kBf16) {
    return Matrix::Dense(Bytes(size_t{1} * rows * cols * SizeOf(dtype)), dtype, rows, cols);
  }

  // These two do nothing after a failure.
  template <typename T>
  T* Upload(const std::vector<T>& host) {
    T* device = Array<T>(std::ssize(host));
    if (status_.ok()) device_.Upload(device, host.data(), host.size() * sizeof(T));
    return device;
  }
  // Fills the matrix with values within `reach` of 0, other ones each time, and returns it. Their
  // sizes are so far apart that even a short sum of products loses bits, and so shows its order.
  Matrix Noise(const Matrix& matrix, float reach = 1);

  // Waits for all work, and says whether the two have the same bits.
  absl::StatusOr<bool> Equal(const Matrix& one, const Matrix& other);

 private:
  Device& device_;
  Stream& stream_;
  std::vector<Buffer> buffers_;
  absl::Status status_;
  uint64_t seed_ = 0;
  uint32_t* differ_ = Array<uint32_t>(1);
};

}  // namespace lockstep::cuda
