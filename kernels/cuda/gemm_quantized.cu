// GEMMs by FP8 and MXFP4 weights: dense or grouped, plain or gated. The codes stay codes as far
// as the registers, where a warp dequantises each of its own once, into B fragments.
//
// Order: that of gemm_bf16.cu.
// Rounding: a weight is Dequantize's bf16. The rest is as in gemm_bf16.cu.
// Free to vary: the tile, the depth of the pipeline, the order of the blocks, and a row's place.

#include <algorithm>

#include "kernels/cuda/arranged_codes.cuh"
#include "kernels/cuda/dequantize.cuh"
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/quantized_layout.h"

namespace lockstep::cuda {
namespace {

template <int kBits>
__global__ void ArrangeCodesKernel(Matrix chunks) {
  AwaitEarlierKernels();
  const int index = QuadOfThread();
  if (index * kQuad >= chunks.cols) return;
  Chunk& chunk = static_cast<Chunk*>(chunks.Address(blockIdx.x))[index];
  chunk = ArrangedCodes<kBits>(chunk);
}

// The warps lie side by side, so that no weight is dequantised twice. A slice is one line of codes.
template <typename F, int kM, int kN>
struct Tile {
  using Format = F;
  static constexpr int kRows = kM;
  static constexpr int kCols = kN;
  static constexpr int kDown = kM / 16;  // a warp's 16x16 blocks
  static constexpr int kAcross = kN / 16 / (kTileThreads / kWarpSize);
  static constexpr int kChunkSteps = 8 / F::kBits;
  static constexpr int kPacking = 16 / F::kBits;

  using Stage = GemmStage<kM, kN, kLineChunks, kPacking>;
  using Loader = GemmLoader<kM, kN, kLineChunks, kPacking>;
  using Sums = GemmSums<kM, kN>;
  static constexpr int kStages = std::min<int>(4, kPortableSharedBytes / sizeof(Stage));
  union Shared {
    Stage stages[kStages];
    Sums sums;
  };
  static_assert(kStages >= 2 && sizeof(Shared) <= kPortableSharedBytes);
};

// The scales of a lane's rows of weights, one in each B fragment. A slice has four pairs of chunks,
// and each of the four lanes that share a row loads those of one pair, a slice ahead.
template <typename T>
class Scales {
 public:
  __device__ __forceinline__ Scales(const Gemm& gemm, const OutputTile& tile)
      : weight_(gemm.weight) {
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      const int fragment = Warp() * kFragments + n;
      const int run = gemm.gated() ? fragment / 2 : fragment;
      const int row = min(tile.first_col + kGateRun * run + FragmentRow(0), weight_.rows - 1);
      const void* matrix = gemm.gated() && n % 2 == 1 ? gemm.up.GroupData(tile.group)
                                                      : weight_.GroupData(tile.group);
      rows_[n] = static_cast<const char*>(matrix) +
                 QuantizedLayout::Of(weight_).ScaleRow(row / weight_.quantization.block_rows);
    }
    Load(0);
  }

  __device__ __forceinline__ void Enter(int slice) {
#pragma unroll
    for (int n = 0; n < kFragments; ++n) current_[n] = next_[n];
    Load(slice + 1);
  }

  __device__ __forceinline__ uint32_t Of(int n, int pair) const {
    return __shfl_sync(kAllLanes, current_[n], Lane() / 4 * 4 + pair);
  }

 private:
  static constexpr int kFragments = 2 * T::kAcross;

  __device__ __forceinline__ void Load(int slice) {
    const int col = min((4 * slice + Lane() % 4) * 32 * T::kChunkSteps, weight_.cols - 1);
#pragma unroll
    for (int n = 0; n < kFragments; ++n) next_[n] = T::Format::LoadScales(rows_[n], weight_, col);
  }

  const Weight& weight_;
  const char* rows_[kFragments];
  uint32_t current_[kFragments] = {};
  uint32_t next_[kFragments];
};

// Multiplies by a pair of chunks, of which the second may lie beyond K.
template <typename T>
__device__ __forceinline__ void MultiplyPair(typename T::Stage& stage, const Scales<T>& scales,
                                             int pair, bool whole,
                                             WarpSums<T::kDown, T::kAcross>& sums) {
  uint32_t codes[T::kAcross][4];
  uint32_t scale[2 * T::kAcross];
#pragma unroll
  for (int n = 0; n < T::kAcross; ++n) stage.weight.LoadB(codes[n], Warp() * T::kAcross + n, pair);
#pragma unroll
  for (int n = 0; n < 2 * T::kAcross; ++n) scale[n] = scales.Of(n, pair);

#pragma unroll
  for (int chunk = 0; chunk < 2; ++chunk) {
    uint32_t b[2 * T::kAcross][2 * T::kChunkSteps];
#pragma unroll
    for (int n = 0; n < 2 * T::kAcross; ++n) {
      // The zeros beyond K must not meet an infinite scale.
      const uint32_t factor = T::Format::FactorOf(chunk == 0 || whole ? scale[n] : 0, chunk);
      T::Format::Dequantize(codes[n / 2][n % 2 * 2 + chunk], factor, b[n]);
    }
#pragma unroll
    for (int step = 0; step < T::kChunkSteps; ++step) {
#pragma unroll
      for (int m = 0; m < T::kDown; ++m) {
        uint32_t a[4];
        stage.x.LoadA(a, m, (2 * pair + chunk) * T::kChunkSteps + step);
#pragma unroll
        for (int n = 0; n < 2 * T::kAcross; ++n) {
          Mma(sums.c[m][n], a, b[n][2 * step], b[n][2 * step + 1]);
        }
      }
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kTileThreads, 2) GemmQuantizedKernel(GemmParams params) {
  const OutputTile tile = BeginTile<T::kRows, T::kCols>(params);
  if (tile.rows == 0) return;
  auto& shared = *SharedMemory<typename T::Shared>();
  const typename T::Loader loader(params.gemm, tile);
#pragma unroll 1
  for (int slice = 0; slice < T::kStages - 1; ++slice) loader.Start(shared.stages[slice], slice);
  Scales<T> scales(params.gemm, tile);
  WarpSums<T::kDown, T::kAcross> sums;

  for (int slice = 0; slice < loader.slices(); ++slice) {
    WaitForCopies<T::kStages - 2>();
    __syncthreads();
    const int ahead = slice + T::kStages - 1;
    loader.Start(shared.stages[ahead % T::kStages], ahead);
    scales.Enter(slice);
    const int chunks = min(kLineChunks, loader.row_chunks() - slice * kLineChunks);
#pragma unroll(T::kDown == 1 ? 2 : 1)
    for (int pair = 0; 2 * pair < chunks; ++pair) {
      MultiplyPair<T>(shared.stages[slice % T::kStages], scales, pair, 2 * pair + 1 < chunks, sums);
    }
  }

  __syncthreads();  // The sums take the place of the stages.
  sums.Store(shared.sums, 0, Warp() * T::kAcross);
  __syncthreads();
  StoreTile(params.gemm, tile, shared.sums);
}

template <typename T>
void LaunchIfChosen(Stream& stream, const char* format, const Gemm& gemm, GemmTile tile) {
  if (tile != GemmTile{T::kRows, T::kCols}) return;
  static const std::string name = format + tile.Name();
  const auto [shape, params] = PlanGemm<T>(stream, gemm);
  stream.Launch(name.c_str(), GemmQuantizedKernel<T>, shape, params);
}

template <typename F>
void Launch(Stream& stream, const char* format, const Gemm& gemm, GemmTile tile) {
  LaunchIfChosen<Tile<F, 16, 64>>(stream, format, gemm, tile);
  LaunchIfChosen<Tile<F, 32, 64>>(stream, format, gemm, tile);
  LaunchIfChosen<Tile<F, 64, 128>>(stream, format, gemm, tile);
}

}  // namespace

void GemmQuantized(Stream& stream, const Gemm& gemm, GemmTile tile) {
  if (gemm.weight.quantization.encoding == Encoding::kE4m3) {
    Launch<E4m3>(stream, "GemmE4m3/", gemm, tile);
  } else {
    Launch<E2m1>(stream, "GemmE2m1/", gemm, tile);
  }
}

void ArrangeCodes(Stream& stream, Encoding encoding, void* codes, int rows, int row_bytes) {
  const Matrix chunks = Matrix::Dense(codes, DType::kF32, rows, row_bytes / 4);
  stream.Launch("ArrangeCodes",
                encoding == Encoding::kE4m3 ? ArrangeCodesKernel<E4m3::kBits>
                                            : ArrangeCodesKernel<E2m1::kBits>,
                QuadGrid(rows, chunks.cols / kQuad), chunks);
}

}  // namespace lockstep::cuda
