#pragma once

#include <functional>
#include <vector>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/trial_memory.h"

namespace lockstep::cuda {

// A model's GEMMs of one shape at one number of rows, on their own weights and on noise. It times
// kernels, and compares their bits with those of the default tile. The references must outlive it.
class GemmTrial {
 public:
  // Requires that `memory` stays without a failure, which the caller must check before any use.
  GemmTrial(Stream& stream, TrialMemory& memory, const GemmShape& shape, const ModelGemms& gemms);

  // Makes the rest work on this many tokens, up to the GEMMs' `max_tokens`.
  void SetTokens(Device& device, int tokens);
  const Gemm& gemm() const { return runs_.front(); }

  // Whether our kernel also does PrepareQkv at this number of rows.
  bool fuses() const { return gemms_.head_dim > 0 && gemm().out.rows <= kMaxFusedRows; }

  // For one call. Infinite if the library refuses.
  double Seconds(GemmTile tile);
  double Seconds(const LibraryKernel& library);

  // Compares the fp32 accumulators.
  absl::StatusOr<bool> GivesOurBits(GemmTile tile);
  // The library rounds to bf16, which hides nearly every change of order. So it is also tried on a
  // weight whose second half of terms cancels the first, which leaves the accumulator's own error.
  absl::StatusOr<bool> GivesOurBits(const LibraryKernel& library);

 private:
  // Queues the GEMM, or returns false if it cannot.
  using Kernel = std::function<bool(const Gemm&)>;

  double Time(const Kernel& kernel);
  PrepareQkvArgs Preparing(const Matrix& qkv) const;
  absl::StatusOr<bool> Agrees(const Kernel& kernel, Gemm gemm, DType out);
  // The second half of each row becomes the first, times `factor`.
  void Mirror(const Matrix& matrix, float factor);

  Stream& stream_;
  TrialMemory& memory_;
  const GemmShape& shape_;
  const ModelGemms& gemms_;
  const int blocks_;  // side by side in x and in the result

  // Each has room for the most rows.
  Matrix x_, expected_, actual_;
  int32_t *offsets_ = nullptr, *sources_ = nullptr;
  // For PrepareQkv: every token's position and row of the cache, and all norms and angles.
  const int32_t* zeros_ = nullptr;
  const float* floats_ = nullptr;
  Matrix cancelling_;  // no rows if the library may not run
  bool cancelling_filled_ = false;
  int filled_rows_ = 0;  // of x

  std::vector<Gemm> runs_;  // on one layer each, enough of them to leave nothing in L2
};

}  // namespace lockstep::cuda
