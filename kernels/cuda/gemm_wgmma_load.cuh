// The producer of gemm_wgmma.cu: a warp that finds the block's tiles, and those that load them.
#pragma once

#include <cstdint>

#include "kernels/cuda/arrival.cuh"
#include "kernels/cuda/gemm_wgmma.cuh"

namespace lockstep::cuda::wgmma {

// The next tile is taken this many slices before the end of a tile's loads: early enough to be
// found in time, and late enough to go to a block that will soon be free.
inline constexpr int kLeadSlices = 4;

// A group's rows are divided evenly among as few tiles as hold them. Tiles are numbered group by
// group, so that those that read the same weights run together. A whole warp calls this.
__device__ __forceinline__ OutputTile TileAt(const Params& params, int index) {
  const Gemm& gemm = params.gemm;
  const int32_t* offsets = gemm.groups.offsets;
  const auto tiles_of = [&](int rows) { return CeilDiv(rows, params.tile_units * kRowUnit); };
  const int line = index / params.col_tiles;
  Place place;
  int first = 0, rows = gemm.out.rows;
  if (offsets == nullptr) {
    place = {line / tiles_of(rows), line % tiles_of(rows)};
    if (place.owner >= gemm.diagonal.groups) return {};
  } else {
    place = FindItem(line, gemm.weight.groups,
                     [&](int group) { return tiles_of(offsets[group + 1] - offsets[group]); });
    if (place.owner < 0) return {};
    first = offsets[place.owner];
    rows = offsets[place.owner + 1] - first;
  }

  // As in FindTile, tiles sweep across a band of rows.
  constexpr int kBand = 16;
  const int row_tiles = tiles_of(rows);
  const int band_start = place.index / kBand * kBand;
  const int band_tiles = min(kBand, row_tiles - band_start);
  const int in_band = (place.index - band_start) * params.col_tiles + index % params.col_tiles;
  const int row_tile = band_start + in_band % band_tiles;

  const int units = CeilDiv(rows, kRowUnit);
  const auto start_of = [&](int tile) {
    return min(rows, kRowUnit * (tile * (units / row_tiles) + min(tile, units % row_tiles)));
  };
  return {place.owner, first + start_of(row_tile), start_of(row_tile + 1) - start_of(row_tile),
          in_band / band_tiles * kConsumers * ConsumerCols(gemm)};
}

__device__ __forceinline__ void FindStarts(const Gemm& gemm, const OutputTile& tile, Job& job) {
#pragma unroll
  for (int first = 0; first < kGatherRows; first += kWarpSize / kGatherPasses) {
    const int pass = Lane() % kGatherPasses, in_pass = first + Lane() / kGatherPasses;
    const int in_tile = pass * kGatherRows + in_pass;
    const int row = tile.first_row + min(in_tile, tile.rows - 1);
    const uint32_t start = (gemm.groups.sources != nullptr ? gemm.groups.sources[row] : row) *
                           static_cast<uint32_t>(gemm.x.stride / kChunkValues);
    job.starts[in_pass].by_pass[pass] = in_tile < tile.rows ? start : kNoChunk;
  }
}

// A tile without rows ends the block. The last block to end leaves both counters at zero.
__device__ __forceinline__ void Schedule(const Params& params, Shared& shared) {
  auto index = static_cast<int>(blockIdx.x);
  for (int parity = 0;; parity ^= 1) {
    const OutputTile tile = TileAt(params, index);
    Job& job = shared.jobs[parity];
    if (Lane() == 0) job.tile = tile;
    if (tile.rows > 0 && Gathers(params.gemm)) FindStarts(params.gemm, tile, job);
    Arrive(shared.job_ready);
    if (tile.rows == 0) break;
    WaitForPhase(shared.job_wanted, parity);
    if (Lane() == 0) index = static_cast<int>(gridDim.x + atomicAdd(&params.counters[0], 1u));
    index = Uniform(index);
  }
  if (Lane() == 0 && CountArrival(&params.counters[1], gridDim.x)) params.counters[0] = 0;
}

// One thread starts all that TMA brings to a stage: the weights, and `x_rows` of x.
__device__ __forceinline__ void StartBoxes(const Params& params, const OutputTile& tile, int slice,
                                           int x_rows, Stage& stage, Mbarrier& full) {
  const bool gated = params.gemm.gated();
  const int k = slice * params.weight_box_cols;
  const int values = kWgmmaTile.cols * params.weight_box_cols + x_rows * kBox;
  ArriveExpecting(full, values * static_cast<int>(sizeof(Bf16)));
#pragma unroll
  for (int consumer = 0; consumer < kConsumers; ++consumer) {
    const int col = tile.first_col + consumer * ConsumerCols(params.gemm);
    auto& boxes = stage.weights[consumer].boxes;
    CopyBox(boxes[0], params.weight, k, col, tile.group, full);
    CopyBox(boxes[1], gated ? params.up : params.weight, k, gated ? col : col + kBox, tile.group,
            full);
  }
#pragma unroll 1
  for (int row = 0; row < x_rows; row += params.x_box_rows) {
    CopyBox(stage.x.At(0, 0) + row * kLineChunks, params.x, slice * kBox, tile.first_row + row, 0,
            full);
  }
}

// Starts this thread's share of the rows of x. Those beyond the tile's are left as they are, since
// each reaches only its own results.
__device__ __forceinline__ void Gather(const Gemm& gemm, const Job& job, const Chunk* x, int slice,
                                       Stage& stage) {
  const int chunk = slice * kLineChunks + ChunkInLine();
  // The swizzle repeats after two passes.
  Chunk* const to[] = {stage.x.At(RowInPass(), ChunkInLine()),
                       stage.x.At(RowInPass() + kGatherRows, ChunkInLine())};
  const Job::Starts starts = job.starts[RowInPass()];
#pragma unroll
  for (int pass = 0; pass < kGatherPasses; ++pass) {
    GatherAsync(to[pass % 2] + pass / 2 * 2 * kGatherRows * kLineChunks, x + chunk,
                starts.by_pass[pass], chunk * kChunkValues < gemm.weight.cols);
  }
}

template <bool kGathers>
__device__ __forceinline__ void Load(const Params& params, int warp, Shared& shared) {
  const Gemm& gemm = params.gemm;
  Turn turn;
  for (int parity = 0;; parity ^= 1) {
    WaitForPhase(shared.job_ready, parity);
    const Job& job = shared.jobs[parity];
    const OutputTile tile = Uniform(job.tile);
    if (tile.rows == 0) break;
    const auto* x = static_cast<const Chunk*>(gemm.x.Address(0, tile.group * gemm.diagonal.x_step));
    const int x_rows = kGathers ? 0 : CeilDiv(tile.rows, params.x_box_rows) * params.x_box_rows;
#pragma unroll 1
    for (int slice = 0; slice < params.slices; ++slice, turn.Advance()) {
      if (slice == max(params.slices - kLeadSlices, 0)) Arrive(shared.job_wanted);
      Stage& stage = shared.stages[turn.stage()];
      Mbarrier& full = shared.full[turn.stage()];
      WaitForPhase(shared.empty[turn.stage()], turn.parity() ^ 1);
      if (warp == 0 && ElectOne()) {
        if (slice == 0) shared.tiles[turn.stage()] = tile;
        StartBoxes(params, tile, slice, x_rows, stage, full);
      }
      if constexpr (kGathers) {
        Gather(gemm, job, x, slice, stage);
        ArriveAfterCopies(full);
      }
    }
  }

  // One more turn tells the consumers to end.
  Mbarrier& full = shared.full[turn.stage()];
  WaitForPhase(shared.empty[turn.stage()], turn.parity() ^ 1);
  if (Thread() == 0) {
    shared.tiles[turn.stage()] = {};
    Arrive(full);
  }
  if constexpr (kGathers) {
    // No thread ends with copies in flight.
    ArriveAfterCopies(full);
    WaitForPhase(full, turn.parity());
  }
}

__device__ __forceinline__ void Produce(const Params& params, int warp, Shared& shared) {
  if (warp == kLoadingWarps) {
    Schedule(params, shared);
  } else if (Gathers(params.gemm)) {
    Load<true>(params, warp, shared);
  } else if (warp == 0) {
    Load<false>(params, warp, shared);
  }
}

}  // namespace lockstep::cuda::wgmma
