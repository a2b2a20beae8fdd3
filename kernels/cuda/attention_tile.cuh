// The online softmax on mma fragments, for the attention kernels that use the tensor cores.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/quad.cuh"
#include "kernels/cuda/shared_tile.cuh"

namespace lockstep::cuda {

// The blocks that share an SM, where they hide one another's waits. Only the SMs of sm_90 have the
// shared memory for three with heads wider than 64.
#if __CUDA_ARCH__ == 900
template <int kDim>
inline constexpr int kResidentBlocks = kDim <= kUsualHeadDim ? 3 : 2;
#else
template <int kDim>
inline constexpr int kResidentBlocks = kDim <= 64 ? 3 : 2;
#endif

// The same for the host, and for the whole GPU.
inline int ResidentBlocks(const Stream& stream, int dim) {
  const int widest_of_three = stream.gpu().Info().major == 9 ? kUsualHeadDim : 64;
  return (dim <= widest_of_three ? 3 : 2) * stream.multiprocessors();
}

// Starts this thread's share of one head of a query, which is its row in that pass.
template <int kRows, int kChunks>
__device__ __forceinline__ void StartQuery(SharedTile<kRows, kChunks>& tile, int pass,
                                           const AttentionArgs& args, int token, int head,
                                           bool exists) {
  const auto* q = static_cast<const Chunk*>(args.q.Address(token, head * args.head_dim));
  tile.CopyRow(pass, q + ChunkInLine(), exists, args.head_dim / 8);
}

// Of 16 rows and a tile of keys, as C fragments.
using TileScores = float[kKeyTile / 8][4];

// Adds the scores of the warp's 16 rows, for a block whose warps each have their own.
template <int kDim, int kRows>
__device__ __forceinline__ void AddScores(SharedTile<kRows, kDim / 8>& queries,
                                          SharedTile<kKeyTile, kDim / 8>& keys,
                                          TileScores& scores) {
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    uint32_t q[4];
    queries.LoadA(q, Warp(), step);
#pragma unroll
    for (int n = 0; n < kKeyTile / 16; ++n) {
      uint32_t k[4];
      keys.LoadB(k, n, step);
      Mma(scores[2 * n], q, k[0], k[1]);
      Mma(scores[2 * n + 1], q, k[2], k[3]);
    }
  }
}

// A bit for each of this lane's 16 scores in a row, which is set if its key is below `end`.
__device__ __forceinline__ uint32_t KeysBelow(int end) {
  const int keys = min(max(end - FragmentCol(), 0), kKeyTile);
  return (1u << (keys / 8 * 2 + min(keys % 8, 2))) - 1;
}

// Leaves a row the scores whose bits are set in `seen`.
__device__ __forceinline__ void MaskScores(int half, uint32_t seen, TileScores& scores) {
#pragma unroll
  for (int i = 0; i < kKeyTile / 4; ++i) {
    if ((seen >> i & 1) == 0) scores[i / 2][2 * half + i % 2] = -kInfinity;
  }
}

// One span of a warp's 16 rows, with 8 kFragments channels. A lane has a part in two of the rows:
// the halves of its fragments.
template <int kFragments>
struct SpanFragments {
  Softmax softmax[2];  // with this lane's part of the denominator
  float numerators[kFragments][4] = {};

  // One row's step of the online softmax. It sees the tile's first `keys`, which may be none if it
  // has seen some before. Two neighbouring C fragments are one A fragment, so the probabilities `p`
  // stay in registers.
  __device__ __forceinline__ void TakeScores(int half, int keys, float scale, TileScores& scores,
                                             uint32_t (&p)[kKeyTile / 16][4]) {
    if (keys < kKeyTile) MaskScores(half, KeysBelow(keys), scores);
    Rescale(half, MaxWith(half, scores), scale);
#pragma unroll
    for (int step = 0; step < kKeyTile / 16; ++step) Exponentiate(half, step, scores, scale, p);
  }

  // The parts of that step follow. This is the row's new maximum.
  __device__ __forceinline__ float MaxWith(int half, const TileScores& scores) const {
    float max = softmax[half].max;
#pragma unroll
    for (int n = 0; n < kKeyTile / 8; ++n) {
      max = fmaxf(max, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
    }
    return MaxOverFourLanes(max);
  }

  // The row's sums so far move to it.
  __device__ __forceinline__ void Rescale(int half, float max, float scale) {
    const float decay = Relative(softmax[half].max, max, scale);
    softmax[half] = {max, softmax[half].denominator * decay};
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      numerators[n][2 * half] *= decay;
      numerators[n][2 * half + 1] *= decay;
    }
  }

  // Then come the tile's keys, 16 in each step, in ascending order.
  __device__ __forceinline__ void Exponentiate(int half, int step, const TileScores& scores,
                                               float scale, uint32_t (&p)[kKeyTile / 16][4]) {
#pragma unroll
    for (int n = 2 * step; n < 2 * step + 2; ++n) {
      TakeProbabilities(half, n, Relative(scores[n][2 * half], softmax[half].max, scale),
                        Relative(scores[n][2 * half + 1], softmax[half].max, scale), p);
    }
  }

  // This lane's two keys of fragment n.
  __device__ __forceinline__ void TakeProbabilities(int half, int n, float even, float odd,
                                                    uint32_t (&p)[kKeyTile / 16][4]) {
    softmax[half].denominator = (softmax[half].denominator + even) + odd;
    p[n / 2][n % 2 * 2 + half] = PackBf16(even, odd);
  }

  // This lane's part of a row of fragment n, whose eight channels go to `to`.
  __device__ __forceinline__ void Store(int half, int n, float* to) const {
    *reinterpret_cast<FloatPair*>(to + FragmentCol()) = {numerators[n][2 * half],
                                                         numerators[n][2 * half + 1]};
  }

  // Finishes a row whose numerators here, of the channels from `first_col` on, are those of all its
  // keys. So is `total`.
  __device__ __forceinline__ void StoreOutput(int half, Softmax total, const AttentionArgs& args,
                                              int heads, int token, int head, int first_col) const {
    total = total.WithSink(args, head);
    const int col = first_col + FragmentCol();
    auto* out = static_cast<uint32_t*>(args.out.Address(token, head * args.head_dim + col));
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      const uint32_t pair = PackBf16(total.Output(numerators[n][2 * half]),
                                     total.Output(numerators[n][2 * half + 1]));
      if (first_col + 8 * n < args.head_dim) out[4 * n] = pair;
    }
    if (col == 0) total.StoreLogSumExp(args, heads, token, head);
  }
};

// The same rows' finished spans, for a kernel that has the registers to keep them.
template <int kFragments>
struct SpanTotals {
  Softmax softmax[2];
  Quad numerators[kFragments] = {};

  // Merges the span in, and starts it anew.
  __device__ __forceinline__ void Absorb(SpanFragments<kFragments>& span, float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SpanWeights weights = softmax[half].Absorb(span.softmax[half].OverFourLanes(), scale);
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        const int i = 2 * half + j % 2;
        numerators[j / 2][i] = weights.Merge(numerators[j / 2][i], span.numerators[j / 2][i]);
      }
    }
    span = {};
  }

  // This lane's two outputs in a row of fragment n, given the row's final softmax.
  __device__ __forceinline__ uint32_t Outputs(int half, int n, const Softmax& row) const {
    return PackBf16(row.Output(numerators[n][2 * half]), row.Output(numerators[n][2 * half + 1]));
  }
};

}  // namespace lockstep::cuda
