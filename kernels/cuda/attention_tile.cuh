// The online softmax on mma fragments, for the attention kernels that use the tensor cores.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/quad.cuh"
#include "kernels/cuda/shared_tile.cuh"

namespace lockstep::cuda {

// One span of a warp's 16 rows, with 8 kFragments channels. A lane has a part in two of the rows:
// the halves of its fragments.
template <int kFragments>
struct SpanFragments {
  Softmax softmax[2];  // with this lane's part of the denominator
  float numerators[kFragments][4] = {};

  // One row's step of the online softmax. It sees the tile's keys from `first` to `last`. Two
  // neighbouring C fragments are one A fragment, so the probabilities `p` stay in registers.
  __device__ __forceinline__ void TakeScores(int half, int first, int last, float scale,
                                             float (&scores)[kKeyTile / 8][4],
                                             uint32_t (&p)[kKeyTile / 16][4]) {
    if (last < kKeyTile - 1) {
#pragma unroll
      for (int n = 0; n < kKeyTile / 8; ++n) {
        if (8 * n + FragmentCol() > last) scores[n][2 * half] = -kInfinity;
        if (8 * n + FragmentCol() + 1 > last) scores[n][2 * half + 1] = -kInfinity;
      }
    }
    if (first > 0) {
#pragma unroll
      for (int n = 0; n < kKeyTile / 8; ++n) {
        if (8 * n + FragmentCol() < first) scores[n][2 * half] = -kInfinity;
        if (8 * n + FragmentCol() + 1 < first) scores[n][2 * half + 1] = -kInfinity;
      }
    }
    float max = softmax[half].max;
#pragma unroll
    for (int n = 0; n < kKeyTile / 8; ++n) {
      max = fmaxf(max, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
    }
    max = MaxOverFourLanes(max);
    // A row that sees none of the tile keeps its state, and so never forms -inf minus -inf.
    if (last < 0 || first >= kKeyTile) return;

    Rescale(half, max, scale);
#pragma unroll
    for (int n = 0; n < kKeyTile / 8; ++n) {
      TakeProbabilities(half, n, Relative(scores[n][2 * half], max, scale),
                        Relative(scores[n][2 * half + 1], max, scale), p);
    }
  }

  // The first part of that step: the row's sums so far move to a new maximum.
  __device__ __forceinline__ void Rescale(int half, float max, float scale) {
    const float decay = Relative(softmax[half].max, max, scale);
    softmax[half] = {max, softmax[half].denominator * decay};
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      numerators[n][2 * half] *= decay;
      numerators[n][2 * half + 1] *= decay;
    }
  }

  // The second part, for each n in ascending order: this lane's two keys of fragment n.
  __device__ __forceinline__ void TakeProbabilities(int half, int n, float even, float odd,
                                                    uint32_t (&p)[kKeyTile / 16][4]) {
    softmax[half].denominator = (softmax[half].denominator + even) + odd;
    p[n / 2][n % 2 * 2 + half] = PackBf16(even, odd);
  }

  __device__ __forceinline__ void CopyRow(int half, const SpanFragments& from) {
    softmax[half] = from.softmax[half];
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      numerators[n][2 * half] = from.numerators[n][2 * half];
      numerators[n][2 * half + 1] = from.numerators[n][2 * half + 1];
    }
  }

  // Merges the softmax into `total`, and starts a new one. MoveInto does the same for a fragment.
  __device__ __forceinline__ void EndSpan(Softmax (&total)[2], float scale,
                                          SpanWeights (&weights)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weights[half] = total[half].Absorb(softmax[half].OverFourLanes(), scale);
      softmax[half] = {};
    }
  }

  __device__ __forceinline__ void MoveInto(Quad& total, int n, const SpanWeights (&weights)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      total[i] = weights[i / 2].Merge(total[i], numerators[n][i]);
      numerators[n][i] = 0;
    }
  }

  // This lane's part of a row of fragment n, whose eight channels go to `to`.
  __device__ __forceinline__ void Store(int half, int n, float* to) const {
    *reinterpret_cast<FloatPair*>(to + FragmentCol()) = {numerators[n][2 * half],
                                                         numerators[n][2 * half + 1]};
  }
};

// The same rows' finished spans, for a kernel that has the registers to keep them.
template <int kFragments>
struct SpanTotals {
  Softmax softmax[2];
  Quad numerators[kFragments] = {};

  // Merges the span in, and starts it anew.
  __device__ __forceinline__ void Absorb(SpanFragments<kFragments>& span, float scale) {
    SpanWeights weights[2];
    span.EndSpan(softmax, scale, weights);
#pragma unroll
    for (int n = 0; n < kFragments; ++n) span.MoveInto(numerators[n], n, weights);
  }

  // This lane's two outputs in a row of fragment n, given the row's final softmax.
  __device__ __forceinline__ uint32_t Outputs(int half, int n, const Softmax& row) const {
    return PackBf16(row.Output(numerators[n][2 * half]), row.Output(numerators[n][2 * half + 1]));
  }
};

}  // namespace lockstep::cuda
