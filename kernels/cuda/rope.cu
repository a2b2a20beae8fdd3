// Rotary position embedding.
//
// Order: an output is the sum of two products, never fused.
// Rounding: with `fp32`, the products round to fp32. Otherwise cos, sin and the products are
//   rounded to the output type. So is the sum either way, and the table with `downcast_table`.
// Free to vary: which thread has which pair. It must have both channels, since `out` may be x.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {
namespace {

// A head's threads rotate a quad of pairs each. Unless the rotation is in place, more of them copy
// a quad each of the channels before the rotated ones, and then of those after.
LS_HOST_DEVICE int RotatingThreads(const RopeArgs& args) {
  return CeilDiv(args.rotary_dim / 2, kQuad);
}
LS_HOST_DEVICE int ThreadsPerHead(const RopeArgs& args) {
  if (args.out.data == args.x.data) return RotatingThreads(args);
  return RotatingThreads(args) + CeilDiv(args.form.first, kQuad) +
         CeilDiv(args.head_dim - args.form.first - args.rotary_dim, kQuad);
}

__device__ __forceinline__ void CopyQuad(const RopeArgs& args, int row, int head, int quad) {
  const int after = quad - CeilDiv(args.form.first, kQuad);
  const int col =
      head + (after < 0 ? quad * kQuad : args.form.first + args.rotary_dim + after * kQuad);
  const int end = head + (after < 0 ? args.form.first : args.head_dim);
  StoreQuad(args.out, row, col, end, LoadQuad(args.x, row, col, end));
}

// Rotates the quad of pairs from `pair` on, of the channels that start at column `first`.
__device__ __forceinline__ void RotateQuad(const RopeArgs& args, int row, int first, int pair) {
  const RopeForm& form = args.form;
  const int half = args.rotary_dim / 2;
  const float* angles = args.table + int64_t{args.positions[row]} * args.rotary_dim;
  const Quad cos = LoadQuad(angles, pair, half);
  const Quad sin = LoadQuad(angles + half, pair, half);

  const int end = first + args.rotary_dim;
  const int low_col = first + (form.interleaved ? 2 * pair : pair);
  const int low_end = form.interleaved ? end : first + half;
  const int high_col = low_col + (form.interleaved ? kQuad : half);
  Quad low = LoadQuad(args.x, row, low_col, low_end);
  Quad high = LoadQuad(args.x, row, high_col, end);

  const DType inner = args.fp32 ? DType::kF32 : args.out.dtype;
  const DType table = form.downcast_table ? args.out.dtype : inner;
  const auto times = [&](float x, float factor) {
    return RoundTo(inner, x * RoundTo(table, factor));
  };
  const auto rotate = [&](float& a, float& b, int i) {
    const float sine = form.inverse ? -sin[i] : sin[i];
    const float new_a = times(a, cos[i]) - times(b, sine);
    b = times(b, cos[i]) + times(a, sine);
    a = new_a;
  };
  if (form.interleaved) {
#pragma unroll
    for (int i = 0; i < kQuad / 2; ++i) {
      rotate(low[2 * i], low[2 * i + 1], i);
      rotate(high[2 * i], high[2 * i + 1], kQuad / 2 + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) rotate(low[i], high[i], i);
  }
  StoreQuad(args.out, row, low_col, low_end, low);
  StoreQuad(args.out, row, high_col, end, high);
}

__global__ void RopeKernel(RopeArgs args) {
  AwaitEarlierKernels();
  const int row = static_cast<int>(blockIdx.x);
  const int head = QuadOfThread() / ThreadsPerHead(args) * args.head_dim;
  const int quad = QuadOfThread() % ThreadsPerHead(args);
  if (head >= args.x.cols) return;
  if (quad < RotatingThreads(args)) {
    RotateQuad(args, row, head + args.form.first, quad * kQuad);
  } else {
    CopyQuad(args, row, head, quad - RotatingThreads(args));
  }
}

}  // namespace

void Rope(Stream& stream, const RopeArgs& args) {
  const int heads = args.x.cols / args.head_dim;
  stream.Launch("Rope", RopeKernel, QuadGrid(args.x.rows, heads * ThreadsPerHead(args)), args);
}

}  // namespace lockstep::cuda
