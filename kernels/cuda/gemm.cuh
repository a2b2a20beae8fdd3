// What all GEMMs share: finding a block's tile, loading its operands, and the epilogue. Dense
// and grouped GEMMs differ only in FindTile. In a block-diagonal one, blockIdx.y is the group.
//
// A tile is kRows rows of x by kCols rows of weights. In a gated GEMM those alternate, eight of
// the gate and the same eight of `up`, so the main loop is the same and yields kCols / 2 outputs.
#pragma once

#include <cstdint>

#include "kernels/cuda/gemm_tiles.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/quad.cuh"
#include "kernels/cuda/shared_tile.cuh"

namespace lockstep::cuda {

inline constexpr int kGateRun = 8;

struct GemmParams {
  Gemm gemm;
  int row_tiles;  // an upper bound, for a grouped GEMM
  int col_tiles;
  int prefetched_bytes;  // by each block, of each weight
};

struct GemmLaunch {
  LaunchShape shape;
  GemmParams params;
};

inline GemmLaunch PlanGemm(const Stream& stream, const Gemm& gemm, GemmTile tile,
                           size_t shared_bytes) {
  const GemmGrid grid = GridOf(gemm, tile);
  const int blocks = grid.row_tiles * grid.col_tiles;
  const LaunchShape shape{.blocks = blocks,
                          .blocks_y = gemm.diagonal.groups,
                          .threads = kTileThreads,
                          .shared_bytes = shared_bytes,
                          .spreads = gemm.groups.offsets == nullptr && gemm.out.rows > 16 &&
                                     blocks < 3 * stream.multiprocessors()};
  // Which experts are needed is not known until the kernel before has ended.
  const bool known = gemm.groups.offsets == nullptr && !gemm.weight.quantization.enabled();
  const int64_t bytes =
      int64_t{gemm.weight.groups} * gemm.weight.rows * gemm.weight.cols * SizeOf(gemm.weight.dtype);
  const int prefetched = known ? BytesToPrefetch(stream, shape, bytes, gemm.gated() ? 2 : 1) : 0;
  return {shape, {gemm, grid.row_tiles, grid.col_tiles, prefetched}};
}

// T is a tile, with kRows, kCols and its Shared memory.
template <typename T>
GemmLaunch PlanGemm(const Stream& stream, const Gemm& gemm) {
  return PlanGemm(stream, gemm, {T::kRows, T::kCols}, sizeof(typename T::Shared));
}

__device__ __forceinline__ int DiagonalGroup() { return static_cast<int>(blockIdx.y); }

struct OutputTile {
  int group;
  int first_row;
  int rows;  // 0: the block has no work
  int first_col;
};

// Where the grid has a tile for every row, the one that begins at `row`, if one does. That needs no
// scan of the groups, which a decode of a few tokens would wait for.
template <int kRows>
__device__ __forceinline__ OutputTile TileAtRow(const Gemm& gemm, int row, int first_col) {
  int ended = 0;  // groups before the row
  uint32_t begin = 0, end = ~0u;
  for (int first = Lane(); first < gemm.weight.groups; first += kQuad * kWarpSize) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int group = first + i * kWarpSize;
      const int32_t offset = gemm.groups.offsets[min(group + 1, gemm.weight.groups)];
      const bool before = offset <= row;
      ended += before && group < gemm.weight.groups;
      begin = before ? offset : begin;
      end = !before && end == ~0u ? offset : end;
    }
  }
  const int group = __reduce_add_sync(kAllLanes, ended);
  const int index = row - static_cast<int>(__reduce_max_sync(kAllLanes, begin));
  const int left = static_cast<int>(__reduce_min_sync(kAllLanes, end)) - row;
  if (group == gemm.weight.groups || index % kRows != 0) return {};
  return {group, row, min(kRows, left), first_col};
}

template <int kRows, int kCols>
__device__ __forceinline__ OutputTile FindTile(const GemmParams& params) {
  // Blocks sweep across a band of row tiles, so those that run together share both operands in L2.
  constexpr int kBand = 8;
  const int block = static_cast<int>(blockIdx.x);
  const int band_start = block / (kBand * params.col_tiles) * kBand;
  const int band_tiles = min(kBand, params.row_tiles - band_start);
  const int in_band = block - band_start * params.col_tiles;
  const int row_tile = band_start + in_band % band_tiles;

  const Gemm& gemm = params.gemm;
  const int first_col = in_band / band_tiles * (gemm.gated() ? kCols / 2 : kCols);
  const int32_t* offsets = gemm.groups.offsets;
  if (offsets == nullptr) {
    return {DiagonalGroup(), row_tile * kRows, min(kRows, gemm.out.rows - row_tile * kRows),
            first_col};
  }
  AwaitEarlierKernels();
  if (kRows <= 16 && params.row_tiles == gemm.out.rows) {
    return TileAtRow<kRows>(gemm, row_tile, first_col);
  }
  const Place place = FindItem(row_tile, gemm.weight.groups, [&](int group) {
    return CeilDiv(offsets[group + 1] - offsets[group], kRows);
  });
  if (place.owner < 0) return {};
  const int first_row = offsets[place.owner] + place.index * kRows;
  return {place.owner, first_row, min(kRows, offsets[place.owner + 1] - first_row), first_col};
}

// How every GEMM kernel starts. A dense one has not yet waited for earlier kernels, so that it can
// work out its addresses meanwhile.
template <int kRows, int kCols>
__device__ __forceinline__ OutputTile BeginTileEarly(const GemmParams& params) {
  const Gemm& gemm = params.gemm;
  PrefetchByGrid(gemm.weight.data, params.prefetched_bytes);
  if (gemm.gated()) PrefetchByGrid(gemm.up.data, params.prefetched_bytes);
  if (gemm.groups.offsets == nullptr && gemm.groups.sources != nullptr) AwaitEarlierKernels();
  return FindTile<kRows, kCols>(params);
}

template <int kRows, int kCols>
__device__ __forceinline__ OutputTile BeginTile(const GemmParams& params) {
  const OutputTile tile = BeginTileEarly<kRows, kCols>(params);
  AwaitEarlierKernels();
  return tile;
}

// One slice along K of both operands. A chunk of weights meets kPacking chunks of x.
template <int kRows, int kCols, int kChunks, int kPacking = 1>
struct GemmStage {
  SharedTile<kRows, kChunks * kPacking> x;
  SharedTile<kCols, kChunks> weight;
};

// Streams a tile's operands, gathering the rows of x. Whatever lies beyond an edge arrives as zero.
template <int kRows, int kCols, int kChunks, int kPacking = 1>
class GemmLoader {
 public:
  using Stage = GemmStage<kRows, kCols, kChunks, kPacking>;

  __device__ __forceinline__ GemmLoader(const Gemm& gemm, const OutputTile& tile) {
    const int chunk_elements = static_cast<int>(sizeof(Chunk)) / SizeOf(gemm.x.dtype);
    row_chunks_ = gemm.weight.cols / chunk_elements / kPacking;

    x_ = static_cast<const Chunk*>(gemm.x.Address(0, DiagonalGroup() * gemm.diagonal.x_step));
    x_passes_ = CeilDiv(tile.rows - RowInPass(), kPassRows);
    const int32_t* sources = gemm.groups.sources;
#pragma unroll
    for (int pass = 0; pass < kRows / kPassRows; ++pass) {
      const int row = tile.first_row + min(pass * kPassRows + RowInPass(), tile.rows - 1);
      x_starts_[pass] = (sources != nullptr ? sources[row] : row) *
                        static_cast<uint32_t>(gemm.x.stride / chunk_elements);
    }

    static_assert(kPassRows == 2 * kGateRun, "a thread keeps to one of the two weights");
    const int pass_cols = gemm.gated() ? kGateRun : kPassRows;
    const int col = tile.first_col + RowInPass() % pass_cols;
    const void* matrix =
        RowInPass() < pass_cols ? gemm.weight.GroupData(tile.group) : gemm.up.GroupData(tile.group);
    weight_ = static_cast<const Chunk*>(matrix) + int64_t{col} * row_chunks_;
    weight_stride_ = pass_cols * row_chunks_;
    weight_passes_ = CeilDiv(gemm.weight.rows - col, pass_cols);
  }

  __device__ __forceinline__ int row_chunks() const { return row_chunks_; }
  __device__ __forceinline__ int slices() const { return CeilDiv(row_chunks_, kChunks); }

  // Commits one group of copies. It is empty beyond the last slice, so that waits count the same.
  __device__ __forceinline__ void Start(Stage& stage, int slice) const {
    const uint32_t first = slice * kChunks + ChunkInLine();
    const uint32_t x_first = slice * kChunks * kPacking + ChunkInLine();
    const int left = row_chunks_ - slice * kChunks;
    if (left > 0) {
#pragma unroll
      for (int pass = 0; pass < kCols / kPassRows; ++pass) {
        stage.weight.template CopyRow<kReadsOnce>(pass, weight_ + (first + pass * weight_stride_),
                                                  pass < weight_passes_, left);
      }
#pragma unroll
      for (int pass = 0; pass < kRows / kPassRows; ++pass) {
        stage.x.CopyRow(pass, x_ + (x_first + x_starts_[pass]), pass < x_passes_, left * kPacking);
      }
    }
    CommitCopies();
  }

 private:
  // Tiles of few rows are chosen where a matrix has about that many, so one tile reads it.
  static constexpr bool kReadsOnce = kRows <= 32;

  // Offsets count chunks, so 32 bits reach 64 GB. Pointers would not fit the large tile's
  // registers.
  int row_chunks_;  // K, of the weights
  const Chunk* x_;
  uint32_t x_starts_[kRows / kPassRows];
  int x_passes_;  // in which this thread's row exists, as is weight_passes_
  const Chunk* weight_;
  uint32_t weight_stride_;  // from pass to pass
  int weight_passes_;
};

// A tile's finished accumulators. They pass through shared memory so that rows are stored whole,
// by one short loop for every kind of GEMM. The padding spreads a fragment over the banks.
template <int kRows, int kCols>
struct alignas(16) GemmSums {
  float values[kRows][kCols + 8];

  __device__ __forceinline__ Quad Biased(int row, int col, const Quad& bias) const {
    return LoadWholeQuad(&values[row][col]) + bias;
  }
};

// A warp's accumulators on the tensor cores: kDown x kAcross blocks of 16x16.
template <int kDown, int kAcross>
struct WarpSums {
  float c[kDown][2 * kAcross][4] = {};

  // `down` and `across` are its first block's place in the tile.
  template <typename Sums>
  __device__ __forceinline__ void Store(Sums& sums, int down, int across) const {
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
#pragma unroll
      for (int n = 0; n < 2 * kAcross; ++n) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float* row = sums.values[16 * (down + m) + FragmentRow(half)];
          *reinterpret_cast<FloatPair*>(row + 16 * across + 8 * n + FragmentCol()) = {
              c[m][n][2 * half], c[m][n][2 * half + 1]};
        }
      }
    }
  }
};

// Without a bias this is -0, whose addition changes no float.
__device__ __forceinline__ Quad LoadBias(const float* bias, int first, int col, int end) {
  return bias != nullptr ? LoadQuad(bias + first, col, end) : Quad{-0.0f, -0.0f, -0.0f, -0.0f};
}

// StoreTile of a gated GEMM, a thread an output. With few rows, quads would leave most threads idle
// behind four activations in a row.
template <int kRows, int kCols>
__device__ __forceinline__ void StoreGatedElements(const Gemm& gemm, const OutputTile& tile,
                                                   const GemmSums<kRows, kCols>& sums) {
  constexpr int kOutputs = kCols / 2;
  const int in_tile = Thread() % kOutputs;
  const int col = tile.first_col + in_tile;
  if (col >= gemm.weight.rows) return;
  const int bias_col = tile.group * gemm.groups.bias_stride + col;
  const float bias = gemm.bias != nullptr ? gemm.bias[bias_col] : -0.0f;
  const float up_bias = gemm.up_bias != nullptr ? gemm.up_bias[bias_col] : -0.0f;
  const DType dtype = gemm.out.dtype;
#pragma unroll 1
  for (int row = Thread() / kOutputs; row < tile.rows; row += kTileThreads / kOutputs) {
    const float* gate = &sums.values[row][in_tile + in_tile / kGateRun * kGateRun];
    gemm.out.Set(tile.first_row + row, col,
                 SwiGluOf(RoundTo(dtype, gate[0] + bias), RoundTo(dtype, gate[kGateRun] + up_bias),
                          gemm.limit, gemm.form, dtype));
  }
}

template <int kRows, int kCols>
__device__ __forceinline__ void StoreTile(const Gemm& gemm, const OutputTile& tile,
                                          const GemmSums<kRows, kCols>& sums) {
  if (kRows <= 16 && gemm.gated()) return StoreGatedElements(gemm, tile, sums);
  const int row_quads = (gemm.gated() ? kCols / 2 : kCols) / kQuad;
  const int in_tile = Thread() % row_quads * kQuad;
  const int col = tile.first_col + in_tile;
  const int end = gemm.weight.rows;
  if (col >= end) return;
  const int first_bias = tile.group * gemm.groups.bias_stride;
  const Quad bias = LoadBias(gemm.bias, first_bias, col, end);
  const Quad up_bias = LoadBias(gemm.up_bias, first_bias, col, end);
  const int sum_col = gemm.gated() ? in_tile + in_tile / kGateRun * kGateRun : in_tile;
  const int shift = DiagonalGroup() * gemm.diagonal.out_step;

  for (int row = Thread() / row_quads; row < tile.rows; row += kTileThreads / row_quads) {
    Quad out = sums.Biased(row, sum_col, bias);
    if (gemm.gated()) {
      const Quad up = sums.Biased(row, sum_col + kGateRun, up_bias);
      const DType dtype = gemm.out.dtype;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        out[i] =
            SwiGluOf(RoundTo(dtype, out[i]), RoundTo(dtype, up[i]), gemm.limit, gemm.form, dtype);
      }
    }
    StoreQuad(gemm.out, tile.first_row + row, shift + col, shift + end, out);
  }
}

}  // namespace lockstep::cuda
