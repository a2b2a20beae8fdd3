#include "kernels/cuda/trial_memory.h"

#include "base/status.h"
#include "kernels/cuda/kernels.h"

namespace lockstep::cuda {

void* TrialMemory::Bytes(size_t bytes) {
  if (!status_.ok()) return nullptr;
  absl::StatusOr<Buffer> buffer = device_.Allocate(LibraryOffer::Aligned(bytes));
  status_ = buffer.status();
  return buffer.ok() ? buffers_.emplace_back(*std::move(buffer)).get() : nullptr;
}

Matrix TrialMemory::Noise(const Matrix& matrix, float reach) {
  if (status_.ok()) Fill(stream_, matrix, {.seed = ++seed_, .reach = reach}, /*taper=*/0.25f);
  return matrix;
}

absl::StatusOr<bool> TrialMemory::Equal(const Matrix& one, const Matrix& other) {
  uint32_t differ = 0;
  device_.Upload(differ_, &differ, sizeof(differ));
  Compare(stream_, one, other, differ_);
  device_.Download(&differ, differ_, sizeof(differ));
  LS_RETURN_IF_ERROR(device_.Synchronize());
  return differ == 0;
}

}  // namespace lockstep::cuda
