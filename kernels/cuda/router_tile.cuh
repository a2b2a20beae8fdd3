// How a block computes a tile of router logits. router_logits.cu states the order and the rounding.
//
// Eight lanes share a logit, each with four neighbouring partial sums of its warp sum, so that
// operands load as quads. A warp has four such groups, two down the tokens and two across the
// experts. They alternate lane by lane, since shared memory serves neighbours' equal loads as one.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/quad.cuh"
#include "kernels/cuda/shared_tile.cuh"

namespace lockstep::cuda {

__device__ __forceinline__ void StoreLogit(const RouterLogitsArgs& args, int token, int expert,
                                           float sum) {
  args.out.Set(token, expert, args.bias != nullptr ? sum + args.bias[expert] : sum);
}

// A slice of some rows of a matrix. The padding gives two neighbouring rows different banks.
template <typename T, int kRows, int kCols>
struct alignas(16) RowSlices {
  static constexpr int kChunkElements = sizeof(Chunk) / sizeof(T);
  static constexpr int kRowChunks = kCols / kChunkElements;

  T values[kRows][kCols + 4 * kChunkElements];

  // Zeros fill the last step of a row. Rows beyond `rows` are left as they are.
  template <int kThreads>
  __device__ __forceinline__ void Start(const T* first, int64_t stride, int rows, int cols) {
    static_assert(kThreads % kRowChunks == 0 && kRows * kRowChunks % kThreads == 0);
    const int col = Thread() % kRowChunks * kChunkElements;
    if (col >= CeilDiv(cols, kSumLanes) * kSumLanes) return;
#pragma unroll
    for (int pass = 0; pass < kRows; pass += kThreads / kRowChunks) {
      const int row = pass + Thread() / kRowChunks;
      if (row < rows) CopyAsync(&values[row][col], first + row * stride + col, col < cols);
    }
  }
};

// The steps of a butterfly that lie between lanes, for kCount logits. While a lane has several, it
// hands half of them to its partner and takes the other half. Those that it keeps end up first in
// `sums`, and the result is the index that the first of them had.
template <int kCount, int kDistance = kWarpSize / 2>
__device__ __forceinline__ int ButterflyBetweenLanes(Quad* sums) {
  if constexpr (kDistance < kQuad) {
    return 0;
  } else {
    constexpr int kHalf = kCount / 2;
    constexpr int kKept = kCount - kHalf;
    const bool upper = (Lane() & kDistance) != 0;
#pragma unroll
    for (int n = 0; n < kKept; ++n) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        const float first = sums[n][i], second = sums[kHalf + n][i];
        sums[n][i] = (upper ? second : first) +
                     __shfl_xor_sync(kAllLanes, upper ? first : second, kDistance);
      }
    }
    return (upper ? kHalf : 0) + ButterflyBetweenLanes<kKept, kDistance / 2>(sums);
  }
}

// A lane works on kLaneTokens x kLaneExperts logits. A slice has kSliceBytes of each row of x.
template <typename T, int kLaneTokens, int kLaneExperts, int kWarpsDown, int kWarpsAcross,
          int kSliceBytes, int kStages>
class RouterTile {
 public:
  static constexpr int kTokens = 2 * kLaneTokens * kWarpsDown;
  static constexpr int kExperts = 2 * kLaneExperts * kWarpsAcross;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarpSize;
  static constexpr int kSlice = kSliceBytes / sizeof(T);
  static_assert(kSumChunk % kSlice == 0);

  struct Stage {
    RowSlices<T, kTokens, kSlice> x;
    RowSlices<float, kExperts, kSlice> weight;
  };
  using Shared = Stage[kStages];
  static_assert(sizeof(Shared) <= kPortableSharedBytes);

  static int Count(const RouterLogitsArgs& args) {
    return CeilDiv(args.x.rows, kTokens) * CeilDiv(args.out.cols, kExperts);
  }

  // The block's place. Blocks that run together share their tokens in L2.
  static __device__ __forceinline__ int Down(const RouterLogitsArgs& args) {
    return static_cast<int>(blockIdx.x) / CeilDiv(args.out.cols, kExperts);
  }
  static __device__ __forceinline__ int Across(const RouterLogitsArgs& args) {
    return static_cast<int>(blockIdx.x) % CeilDiv(args.out.cols, kExperts);
  }

  // It works out its addresses, and only then waits for earlier kernels.
  static __device__ __forceinline__ void Compute(const RouterLogitsArgs& args) {
    Shared& stages = *InRegister(SharedMemory<Shared>());
    const int first_token = Down(args) * kTokens;
    const int first_expert = Across(args) * kExperts;
    const int width = args.x.cols;
    const T* x = static_cast<const T*>(args.x.Address(first_token));
    const float* weight = args.weight + int64_t{first_expert} * width;
    const auto start = [&](int slice) {
      if (const int col = slice * kSlice; col < width) {
        Stage& stage = stages[slice % kStages];
        stage.weight.template Start<kThreads>(weight + col, width, args.out.cols - first_expert,
                                              width - col);
        stage.x.template Start<kThreads>(x + col, args.x.stride, args.x.rows - first_token,
                                         width - col);
      }
      CommitCopies();
    };
    AwaitEarlierKernels();
#pragma unroll
    for (int slice = 0; slice < kStages - 1; ++slice) start(slice);

    float totals[kKept] = {};
    int first_kept = 0;
    for (int slice = 0; slice * kSlice < width;) {
      Quad sums[kLogits] = {};
      do {
        WaitForCopies<kStages - 2>();
        __syncthreads();
        start(slice + kStages - 1);
        Multiply(stages[slice % kStages], min(kSlice, width - slice * kSlice), sums);
        ++slice;
      } while (slice * kSlice < width && slice * kSlice % kSumChunk != 0);
      first_kept = ButterflyBetweenLanes<kLogits>(sums);
#pragma unroll
      for (int n = 0; n < kKept; ++n) {
        totals[n] += (sums[n][0] + sums[n][2]) + (sums[n][1] + sums[n][3]);
      }
    }

    // With fewer than eight logits, several lanes end with the same one.
    if (Lane() / kQuad % CeilDiv(kGroupLanes, kLogits) != 0) return;
#pragma unroll
    for (int n = 0; n < kKept; ++n) {
      const int token = first_token + Token((first_kept + n) / kLaneExperts);
      const int expert = first_expert + Expert((first_kept + n) % kLaneExperts);
      if (token < args.x.rows && expert < args.out.cols) StoreLogit(args, token, expert, totals[n]);
    }
  }

 private:
  static constexpr int kGroupLanes = kSumLanes / kQuad;
  static constexpr int kLogits = kLaneTokens * kLaneExperts;
  static constexpr int kKept = CeilDiv(kLogits, kGroupLanes);

  // A lane's nth, in the tile.
  static __device__ __forceinline__ int Token(int n) {
    return 2 * (Warp() / kWarpsAcross * kLaneTokens + n) + Lane() % 2;
  }
  static __device__ __forceinline__ int Expert(int n) {
    return 2 * (Warp() % kWarpsAcross * kLaneExperts + n) + Lane() / 2 % 2;
  }

  static __device__ __forceinline__ void Multiply(const Stage& stage, int cols,
                                                  Quad (&sums)[kLogits]) {
    const int steps = CeilDiv(cols, kSumLanes);
#pragma unroll(kLogits == 1 ? 8 : 2)
    for (int step = 0; step < steps; ++step) {
      const int col = step * kSumLanes + Lane() / kQuad * kQuad;
      Quad x[kLaneTokens];
#pragma unroll
      for (int t = 0; t < kLaneTokens; ++t) x[t] = LoadWholeQuad(&stage.x.values[Token(t)][col]);
#pragma unroll
      for (int e = 0; e < kLaneExperts; ++e) {
        const Quad weight = LoadWholeQuad(&stage.weight.values[Expert(e)][col]);
#pragma unroll
        for (int t = 0; t < kLaneTokens; ++t) {
          Quad& sum = sums[t * kLaneExperts + e];
#pragma unroll
          for (int i = 0; i < kQuad; ++i) sum[i] = fmaf(x[t][i], weight[i], sum[i]);
        }
      }
    }
  }
};

}  // namespace lockstep::cuda
