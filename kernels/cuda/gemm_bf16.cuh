// The tiles and the main loop of bf16 GEMMs. gemm_bf16.cu states the order and the rounding.
#pragma once

#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/gemm_narrow.cuh"

namespace lockstep::cuda {

// A block's tile is kM x kN x kK, and a warp's kWarpM x kWarpN.
template <int kM, int kN, int kK, int kWarpM, int kWarpN, int kDepth>
struct Bf16Tile {
  static constexpr int kRows = kM;
  static constexpr int kCols = kN;
  static constexpr int kSteps = kK / 16;
  static constexpr int kStages = kDepth;
  static constexpr int kWarpsAcross = kN / kWarpN;
  static constexpr int kThreads = kM / kWarpM * kWarpsAcross * kWarpSize;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kDown = kWarpM / 16;  // a warp's 16x16 blocks
  static constexpr int kAcross = kWarpN / 16;

  using Stage = GemmStage<kM, kN, kK / 8>;
  using Loader = GemmLoader<kM, kN, kK / 8>;
  using Sums = GemmSums<kM, kN>;
  union Shared {
    Stage stages[kDepth];
    Sums sums;
  };
  static_assert(sizeof(Shared) <= kPortableSharedBytes && kSteps % 2 == 0 &&
                kThreads == kTileThreads);
};

// Calls `launch` with a value of the tile's type.
template <typename Launch>
void WithBf16Tile(GemmTile tile, Launch launch) {
  const auto offer = [&]<typename T>(T type) {
    if (tile == GemmTile{T::kRows, T::kCols}) launch(type);
  };
  offer(NarrowTile());
  offer(Bf16Tile<16, 64, 128, 16, 16, 4>());  // decode: 48 KB of weights in flight
  offer(Bf16Tile<32, 64, 128, 32, 16, 4>());
  offer(Bf16Tile<64, 64, 64, 32, 32, 4>());
  offer(Bf16Tile<128, 128, 64, 64, 64, 3>());  // prefill: four mma to an ldmatrix
}

// A warp's accumulators, and the fragments of two steps: one is loaded while the other multiplies.
template <typename T>
class WarpTile {
 public:
  __device__ __forceinline__ void Load(typename T::Stage& stage, int step) {
#pragma unroll
    for (int m = 0; m < T::kDown; ++m) stage.x.LoadA(a_[step % 2][m], down_ + m, step);
#pragma unroll
    for (int n = 0; n < T::kAcross; ++n) stage.weight.LoadB(b_[step % 2][n], across_ + n, step);
  }

  __device__ __forceinline__ void Multiply(int step) {
#pragma unroll
    for (int m = 0; m < T::kDown; ++m) {
#pragma unroll
      for (int n = 0; n < T::kAcross; ++n) {
        const uint32_t(&b)[4] = b_[step % 2][n];
        Mma(sums_.c[m][2 * n], a_[step % 2][m], b[0], b[1]);
        Mma(sums_.c[m][2 * n + 1], a_[step % 2][m], b[2], b[3]);
      }
    }
  }

  __device__ __forceinline__ void Store(typename T::Sums& sums) const {
    sums_.Store(sums, down_, across_);
  }

 private:
  int down_ = Warp() / T::kWarpsAcross * T::kDown;
  int across_ = Warp() % T::kWarpsAcross * T::kAcross;
  uint32_t a_[2][T::kDown][4] = {};
  uint32_t b_[2][T::kAcross][4] = {};
  WarpSums<T::kDown, T::kAcross> sums_;
};

// The block computes its tile, and stores it. This follows BeginTileEarly.
template <typename T>
__device__ __forceinline__ void MultiplyTile(T /*type*/, const Gemm& gemm, const OutputTile& tile) {
  auto& shared = *InRegister(SharedMemory<typename T::Shared>());
  const typename T::Loader loader(gemm, tile);
  WarpTile<T> warp;

  AwaitEarlierKernels();
#pragma unroll 1
  for (int slice = 0; slice < T::kStages - 1; ++slice) loader.Start(shared.stages[slice], slice);
  WaitForCopies<T::kStages - 2>();
  __syncthreads();
  warp.Load(shared.stages[0], 0);

  const int slices = loader.slices();
  int stage = 0;
  int vacant = T::kStages - 1;
  for (int slice = 0; slice < slices; ++slice) {
    loader.Start(shared.stages[vacant], slice + T::kStages - 1);
#pragma unroll
    for (int step = 0; step < T::kSteps - 1; ++step) {
      warp.Load(shared.stages[stage], step + 1);
      warp.Multiply(step);
    }
    // The last step is in registers. So one barrier both vacates this stage and publishes the
    // next, whose first load then hides behind that step.
    WaitForCopies<T::kStages - 2>();
    __syncthreads();
    vacant = stage;
    stage = stage + 1 < T::kStages ? stage + 1 : 0;
    if (slice + 1 < slices) warp.Load(shared.stages[stage], 0);
    warp.Multiply(T::kSteps - 1);
  }

  // No stage has been read or written since the last barrier, so the sums may take their place.
  warp.Store(shared.sums);
  __syncthreads();
  StoreTile(gemm, tile, shared.sums);
}

template <typename T>
GemmLaunch PlanBf16Gemm(const Stream& stream, const Gemm& gemm) {
  GemmLaunch launch = PlanGemm<T>(stream, gemm);
  launch.shape.threads = T::kThreads;
  return launch;
}

}  // namespace lockstep::cuda
