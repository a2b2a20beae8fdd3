// The ops in which an output depends on one element of each input.
//
// Order: nothing is summed.
// Rounding: as kernels/ops.h writes each formula.
// Free to vary: everything else.

#include <algorithm>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kCopyThreads = 256;

// Narrow rows share a block, and wide ones take several.
LS_HOST_DEVICE int CopyThreadsPerRow(const CopyRowsArgs& args) {
  const int quads = CeilDiv(args.to.cols, kQuad);
  return quads < kCopyThreads ? quads : kCopyThreads;
}

__global__ void CopyRowsKernel(CopyRowsArgs args) {
  AwaitEarlierKernels();
  const int per_row = CopyThreadsPerRow(args);
  const int rows = kCopyThreads / per_row;
  const int i = static_cast<int>(blockIdx.x) * rows + Thread() / per_row;
  if (Thread() >= rows * per_row || i >= args.count) return;
  const int from = args.from_rows != nullptr ? args.from_rows[i] : i;
  const int to = args.to_rows != nullptr ? args.to_rows[i] : i;
  if (from == kNoRow || to == kNoRow) return;
  const int col = (static_cast<int>(blockIdx.y) * per_row + Thread() % per_row) * kQuad;
  StoreQuad(args.to, to, col, args.to.cols, LoadQuad(args.from, from, col, args.to.cols));
}

__global__ void JoinColumnsKernel(JoinColumnsArgs args) {
  AwaitEarlierKernels();
  const int row = static_cast<int>(blockIdx.x);
  const int col = QuadOfThread() * kQuad;
  if (col >= args.out.cols) return;
  // With constant indices the cuts stay among the parameters, and out of local memory.
  int first = 0, end = args.out.cols;
#pragma unroll
  for (int i = 1; i < JoinColumnsArgs::kMostPieces; ++i) {
    if (i >= args.count) break;
    if (args.cuts[i] <= col) first = args.cuts[i];
    if (args.cuts[i] > col) end = min(end, args.cuts[i]);
  }
  StoreQuad(args.out, row, col, end,
            LoadQuad(args.Piece(first, end), row, col - first, end - first));
}

// out = B(formula(an element of each input)), for this thread's quad.
template <typename Formula, typename... Inputs>
__device__ __forceinline__ void Map(const Matrix& out, Formula formula, const Inputs&... inputs) {
  const int row = static_cast<int>(blockIdx.x);
  const int col = QuadOfThread() * kQuad;
  if (col >= out.cols) return;
  const auto apply = [&](const auto&... quads) {
    return Quad{formula(quads[0]...), formula(quads[1]...), formula(quads[2]...),
                formula(quads[3]...)};
  };
  StoreQuad(out, row, col, out.cols, apply(LoadQuad(inputs, row, col, out.cols)...));
}

__global__ void ScaleKernel(ScaleArgs args) {
  AwaitEarlierKernels();
  Map(args.x, [&](float x) { return x * args.multiplier / args.divisor; }, args.x);
}

__global__ void AddKernel(AddArgs args) {
  AwaitEarlierKernels();
  const auto add = [&](float x, float delta) {
    return x + RoundTo(args.x.dtype, delta * args.multiplier);
  };
  Map(args.x, add, args.x, args.delta);
}

__global__ void SwiGluKernel(SwiGluArgs args) {
  AwaitEarlierKernels();
  const auto swiglu = [&](float gate, float up) {
    return SwiGluOf(gate, up, args.limit, args.form, args.out.dtype);
  };
  Map(args.out, swiglu, args.gate, args.up);
}

__global__ void PenalizeKernel(PenalizeArgs args) {
  AwaitEarlierKernels();
  const int i = static_cast<int>(blockIdx.x) * Threads() + Thread();
  if (i >= args.count) return;
  const Penalty penalty = args.penalties[i];
  const float logit = args.logits.Get(penalty.row, penalty.token);
  args.logits.Set(penalty.row, penalty.token, penalty.Apply(logit));
}

__global__ void LookUpKernel(LookUpArgs args) {
  AwaitEarlierKernels();
  const int i = static_cast<int>(blockIdx.x) * Threads() + Thread();
  if (i < args.count) args.out[i] = args.table[args.ids[i]] + i * args.step;
}

__global__ void FeedKernel(FeedArgs args) {
  AwaitEarlierKernels();
  const int i = static_cast<int>(blockIdx.x) * Threads() + Thread();
  if (i >= args.count) return;
  const int32_t token = args.sampled[args.token_ids[i]];
  args.token_ids[i] = token == kNoToken ? 0 : token;
}

struct FillParams {
  Matrix out;
  UniformNoise noise;
  float taper;
};

__global__ void FillKernel(FillParams params) {
  AwaitEarlierKernels();
  static_assert(UniformNoise::kRun == kQuad);
  const int row = static_cast<int>(blockIdx.x);
  const int col = QuadOfThread() * kQuad;
  Quad quad;
  params.noise.Run(row, col, quad.values);
  float scale = 1;
#pragma unroll
  for (int i = 1; i < kQuad; ++i) quad[i] *= scale *= params.taper;
  StoreQuad(params.out, row, col, params.out.cols, quad);
}

struct CompareParams {
  Matrix one;
  Matrix other;
  uint32_t* differ;
};

__global__ void CompareKernel(CompareParams params) {
  AwaitEarlierKernels();
  const int row = static_cast<int>(blockIdx.x);
  const int col = QuadOfThread() * kQuad;
  const Quad one = LoadQuad(params.one, row, col, params.one.cols);
  const Quad other = LoadQuad(params.other, row, col, params.one.cols);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    const bool same = BitsOf(one[i]) == BitsOf(other[i]) || (IsNan(one[i]) && IsNan(other[i]));
    if (!same) *params.differ = 1;
  }
}

LaunchShape GridOver(int count) {
  constexpr int kThreads = 128;
  return {.blocks = CeilDiv(count, kThreads), .threads = kThreads};
}

LaunchShape GridOver(int rows, int cols) { return QuadGrid(rows, CeilDiv(cols, kQuad)); }

}  // namespace

void CopyRows(Stream& stream, const CopyRowsArgs& args) {
  const int per_row = CopyThreadsPerRow(args);
  if (per_row == 0) return;
  stream.Launch("CopyRows", CopyRowsKernel,
                LaunchShape{.blocks = CeilDiv(args.count, kCopyThreads / per_row),
                            .blocks_y = CeilDiv(args.to.cols, per_row * kQuad),
                            .threads = ThreadsFor(std::min(args.count, kCopyThreads) * per_row,
                                                  kWarpSize, kCopyThreads / kWarpSize)},
                args);
}

void JoinColumns(Stream& stream, const JoinColumnsArgs& args) {
  stream.Launch("JoinColumns", JoinColumnsKernel, GridOver(args.out.rows, args.out.cols), args);
}

void Scale(Stream& stream, const ScaleArgs& args) {
  stream.Launch("Scale", ScaleKernel, GridOver(args.x.rows, args.x.cols), args);
}

void Add(Stream& stream, const AddArgs& args) {
  stream.Launch("Add", AddKernel, GridOver(args.x.rows, args.x.cols), args);
}

void SwiGlu(Stream& stream, const SwiGluArgs& args) {
  stream.Launch("SwiGlu", SwiGluKernel, GridOver(args.out.rows, args.out.cols), args);
}

void Penalize(Stream& stream, const PenalizeArgs& args) {
  stream.Launch("Penalize", PenalizeKernel, GridOver(args.count), args);
}

void LookUp(Stream& stream, const LookUpArgs& args) {
  stream.Launch("LookUp", LookUpKernel, GridOver(args.count), args);
}

void Feed(Stream& stream, const FeedArgs& args) {
  stream.Launch("Feed", FeedKernel, GridOver(args.count), args);
}

void Fill(Stream& stream, const Matrix& out, const UniformNoise& noise, float taper) {
  stream.Launch("Fill", FillKernel, GridOver(out.rows, out.cols), FillParams{out, noise, taper});
}

void Compare(Stream& stream, const Matrix& one, const Matrix& other, uint32_t* differ) {
  stream.Launch("Compare", CompareKernel, GridOver(one.rows, one.cols),
                CompareParams{one, other, differ});
}

// All kernels are compiled for the same architectures, so one speaks for them.
bool KernelsCanOverlap(Gpu& gpu) {
  return gpu.CanOverlap(reinterpret_cast<void (*)()>(CompareKernel));
}

}  // namespace lockstep::cuda
