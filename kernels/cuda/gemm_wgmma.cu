// Large GEMMs on Hopper's wgmma, by bf16, FP8 or MXFP4 weights: dense or grouped, plain or gated.
//
// The kernel is persistent and warp-specialised. One block stays on each SM, and takes tiles from a
// queue. Its first warpgroup fills a ring of stages, by TMA, and by cp.async for rows of x that
// must be gathered. The other two each multiply half of the weights by all of the rows. The
// weights are wgmma's A and the rows its B, because only B's size can follow an expert's rows.
//
// Order and rounding: those of gemm_bf16.cu and gemm_quantized.cu. A k16 step of wgmma has the bits
// of mma.sync's.
// Free to vary: what those leave free, and which block takes a tile.

#include <algorithm>

#include "kernels/cuda/gemm_wgmma_load.cuh"
#include "kernels/cuda/gemm_wgmma_multiply.cuh"
#include "kernels/cuda/gemm_wgmma_store.cuh"

namespace lockstep::cuda {
namespace wgmma {
namespace {

constexpr int kThreads = (1 + kConsumers) * kGroupThreads;

#if LS_HAS_WGMMA

// Together they are what the launch gives: 168 for each thread.
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

// Calls `multiply` with the least N that holds the rows, as a template argument.
template <int kN, typename Multiply>
__device__ __forceinline__ void WithN(int rows, Multiply multiply) {
  if constexpr (kN > kRowUnit) {
    if (rows <= kN - kRowUnit) return WithN<kN - kRowUnit>(rows, multiply);
  }
  multiply.template operator()<kN>();
}

template <typename Multiplier>
__device__ __forceinline__ void Consume(const Params& params, int consumer, Shared& shared) {
  constexpr int kRows = Multiplier::kTile.rows;
  for (Turn turn;;) {
    WaitForPhase(shared.full[turn.stage()], turn.parity());
    const OutputTile tile = shared.tiles[turn.stage()];
    const int rows = Uniform(tile.rows);
    if (rows == 0) return;
    Sums sums = {};
    for (WgmmaSums& box : sums) Pin<kRows>(box);
    Multiplier multiplier(params.gemm, tile, consumer);
    WithN<kRows>(rows, [&]<int kN>() {
#pragma unroll 1
      for (int slice = 0; slice < params.slices; ++slice, turn.Advance()) {
        if (slice > 0) WaitForPhase(shared.full[turn.stage()], turn.parity());
        FenceAsyncProxy();
        multiplier.template Start<kN>(shared.stages[turn.stage()], slice, sums, [&] {
          if (slice > 0) ArriveAsWarp(shared.empty[turn.previous_stage()]);
        });
      }
      multiplier.Finish();
    });
    for (WgmmaSums& box : sums) Pin<kRows>(box);

    // The last stage is kept for the epilogue.
    const int last = turn.previous_stage();
    Epilogue(params, tile, consumer, shared.stages[last].weights[consumer]).Store(sums);
    FenceAsyncProxy();
    __syncwarp();
    ArriveAsWarp(shared.empty[last]);
  }
}

template <typename Multiplier>
__global__ void __launch_bounds__(kThreads, 1)
    GemmWgmmaKernel(const __grid_constant__ Params params) {
  AwaitEarlierKernels();
  Shared& shared = *SwizzledSharedMemory<Shared>();
  const bool gathers = Gathers(params.gemm);
  if (Thread() == 0) {
    // Every thread that touches a job arrives for itself, so that racecheck can follow the order.
    InitBarrier(shared.job_wanted, (gathers ? kLoadingWarps : 1) * kWarpSize);
    InitBarrier(shared.job_ready, kWarpSize);
  }
  if (Thread() < kStages) {
    InitBarrier(shared.full[Thread()], 1 + (gathers ? kLoadingWarps * kWarpSize : 0));
    InitBarrier(shared.empty[Thread()], kConsumers * kGroupWarps);
  }
  __syncthreads();
  const int warp = Uniform(Warp());
  if (warp < kGroupWarps) {
    ReleaseRegistersDownTo<kProducerRegisters>();
    Produce(params, warp, shared);
  } else {
    AcquireRegistersUpTo<kConsumerRegisters>();
    Consume<Multiplier>(params, warp / kGroupWarps - 1, shared);
  }
}

#else

// Its bound tells Gpu::HasWgmma, and makes a launch fail.
template <typename Multiplier>
__global__ void __launch_bounds__(1) GemmWgmmaKernel(const __grid_constant__ Params params) {}

#endif

// TMA takes codes for the bf16 values that would fill their bytes.
int ValuesFor(const Weight& weight, int cols) {
  return weight.quantization.enabled() ? weight.quantization.CodeBytes(cols) / 2 : cols;
}

TensorMap MapOf(Gpu& gpu, const Weight& weight) {
  return gpu.MapTensor({.data = weight.data,
                        .matrices = weight.groups,
                        .rows = weight.rows,
                        .cols = ValuesFor(weight, weight.cols),
                        .row_stride = ValuesFor(weight, weight.cols),
                        .matrix_stride = weight.group_stride,
                        .box_rows = kBox,
                        .box_cols = ValuesFor(weight, kBox)});
}

TensorMap MapOfX(Gpu& gpu, const Gemm& gemm, int box_rows) {
  return gpu.MapTensor({.data = gemm.x.data,
                        .rows = gemm.x.rows,
                        .cols = gemm.weight.cols,
                        .row_stride = gemm.x.stride,
                        .box_rows = box_rows,
                        .box_cols = kBox});
}

bool StoresChunks(const Gemm& gemm) {
  return gemm.out.dtype == DType::kBf16 &&
         reinterpret_cast<uintptr_t>(gemm.out.data) % sizeof(Chunk) == 0 &&
         (gemm.out.stride | gemm.weight.rows | gemm.diagonal.out_step) % kChunkValues == 0;
}

int64_t TilesOf(const Gemm& gemm, int units) {
  const GemmGrid grid = GridOf(gemm, {units * kRowUnit, kWgmmaTile.cols});
  return int64_t{grid.row_tiles} * grid.col_tiles * gemm.diagonal.groups;
}

// Where the rows are known, shorter tiles may fill the last wave better.
int TileUnits(const Gemm& gemm, int max_units, int multiprocessors) {
  if (gemm.groups.offsets != nullptr) return max_units;
  const auto time = [&](int units) {
    // A tile's weights take as long to arrive as this many units take to multiply.
    constexpr int kLoadUnits = 2;
    return (TilesOf(gemm, units) + multiprocessors - 1) / multiprocessors * (units + kLoadUnits);
  };
  int best = max_units;
  for (int units = max_units - 1; units > 0; --units) {
    if (time(units) < time(best)) best = units;
  }
  return best;
}

Params ParamsOf(const Stream& stream, const Gemm& gemm, GemmTile tile) {
  const int units = TileUnits(gemm, tile.rows / kRowUnit, stream.multiprocessors());
  // A box's size is fixed, and the host does not know the rows of a group's tiles.
  const int x_box_rows = (gemm.groups.offsets != nullptr ? 2 : units) * kRowUnit;
  return {.weight = MapOf(stream.gpu(), gemm.weight),
          .up = gemm.gated() ? MapOf(stream.gpu(), gemm.up) : TensorMap{},
          .x = Gathers(gemm) ? TensorMap{} : MapOfX(stream.gpu(), gemm, x_box_rows),
          .gemm = gemm,
          .slices = CeilDiv(gemm.weight.cols, kBox),
          .weight_box_cols = ValuesFor(gemm.weight, kBox),
          .x_box_rows = x_box_rows,
          .tile_units = units,
          .col_tiles = GridOf(gemm, tile).col_tiles,
          .stores_chunks = StoresChunks(gemm),
          .counters = stream.workspace().counters};
}

template <typename Multiplier>
void Launch(Stream& stream, const char* format, const Gemm& gemm) {
  static const std::string name = format + GemmTile{Multiplier::kTile}.Name();
  const Params params = ParamsOf(stream, gemm, Multiplier::kTile);
  const int64_t tiles = TilesOf(gemm, params.tile_units);
  stream.Launch(name.c_str(), GemmWgmmaKernel<Multiplier>,
                {.blocks = static_cast<int>(std::min<int64_t>(tiles, stream.multiprocessors())),
                 .threads = kThreads,
                 .shared_bytes = sizeof(Shared)},
                params);
}

}  // namespace
}  // namespace wgmma

bool KernelsHaveWgmma(Gpu& gpu) {
  return gpu.HasWgmma(reinterpret_cast<void (*)()>(wgmma::GemmWgmmaKernel<wgmma::ByBf16>));
}

void GemmWgmma(Stream& stream, const Gemm& gemm) {
  if (gemm.out.rows == 0 || gemm.weight.rows == 0) return;
  switch (gemm.weight.quantization.encoding) {
    case Encoding::kNone:
      return wgmma::Launch<wgmma::ByBf16>(stream, "GemmBf16/", gemm);
    case Encoding::kE4m3:
      return wgmma::Launch<wgmma::ByCodes<wgmma::HopperE4m3>>(stream, "GemmE4m3/", gemm);
    case Encoding::kE2m1:
      return wgmma::Launch<wgmma::ByCodes<E2m1>>(stream, "GemmE2m1/", gemm);
  }
}

}  // namespace lockstep::cuda
