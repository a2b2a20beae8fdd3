// The end of a sublayer and the start of the next in one launch, a block a token: the experts'
// combination, the residual addition and the norm.
//
// Order and rounding: those of combine.cu, elementwise.cu and rms_norm.cu, as if each stored.
// Free to vary: the number of warps.

#include "kernels/cuda/combine.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/rms_norm.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWidestBlock = 512;

struct Params {
  AddNormArgs args;
  int prefetched_bytes;
};

// x with the sublayer's result, not yet rounded.
template <typename T, bool kRouted>
__device__ __forceinline__ Quad LoadSum(const AddNormArgs& args, const Term* terms, int row,
                                        int col) {
  const auto load = [&](const Matrix& matrix) {
    return LoadWholeQuad(static_cast<const T*>(matrix.data) + row * matrix.stride + col);
  };
  const bool has_dense = args.dense.cols > 0;
  const Quad x = load(args.x);
  Quad result = load(has_dense ? args.dense : args.x);
  if constexpr (kRouted) {
    const Quad routed = Rounded(kTypeOf<T>, SumTerms<T>(args.routed, terms, col));
    result = has_dense ? Rounded(kTypeOf<T>, routed + result) : routed;
  }
  return x + Rounded(kTypeOf<T>, result * args.multiplier);
}

// A thread loads kQuads quads before it uses any.
template <typename T, bool kRouted, int kQuads>
__global__ void __launch_bounds__(kWidestBlock, 1) AddNormKernel(Params params) {
  const AddNormArgs& args = params.args;
  PrefetchByGrid(args.weight, params.prefetched_bytes);
  AwaitEarlierKernels();
  const int row = static_cast<int>(blockIdx.x);
  const int width = args.x.cols;
  const int step = Threads() * kQuad;
  T* x = InRegister(SharedMemory<T>());
  auto* terms = reinterpret_cast<Term*>(x + width);
  auto* chunk_sums = reinterpret_cast<float*>(terms + args.routed.top_k);
  const auto weight_at = [&](int col) {
    return LoadWholeQuad(args.weight + min(col, width - kQuad));
  };
  Quad weight = weight_at(Thread() * kQuad);
  if constexpr (kRouted) {
    SortTerms(args.routed, row, terms);
    __syncthreads();
  }

#pragma unroll 1
  for (int first = Thread() * kQuad; first < width; first += kQuads * step) {
    Quad sums[kQuads];
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      sums[n] = LoadSum<T, kRouted>(args, terms, row, min(first + n * step, width - kQuad));
    }
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      if (first + n * step < width) StoreWholeQuad(x + first + n * step, sums[n]);
    }
  }
  __syncthreads();  // A warp sum deals the row out differently.

  const float inverse =
      InverseRms(WarpSumByBlock(x, width, chunk_sums, AddSquare()), width, args.epsilon);
  const DType inner = args.high_precision ? DType::kF32 : kTypeOf<T>;
#pragma unroll 1
  for (int col = Thread() * kQuad; col < width; col += step) {
    const Quad next_weight = weight_at(col + step);
    const Quad sum = LoadWholeQuad(x + col);
    StoreWholeQuad(static_cast<T*>(args.x.data) + row * args.x.stride + col, sum);
    StoreQuad(args.out, row, col, width, Normalized(sum, weight, inverse, inner));
    weight = next_weight;
  }
}

template <typename T>
void Launch(Stream& stream, const AddNormArgs& args) {
  const int width = args.x.cols;
  const bool routed = args.routed.top_k > 0;
  // Few rows are bound by one block's latency, and many by the loads that an SM has in flight.
  const int quads = args.x.rows > 2 * stream.multiprocessors() ? 4 : 1;
  const LaunchShape shape{
      .blocks = args.x.rows,
      .threads = ThreadsFor(width, quads * kQuad * kWarpSize, kWidestBlock / kWarpSize),
      .shared_bytes = sizeof(T) * width + sizeof(Term) * args.routed.top_k +
                      sizeof(float) * CeilDiv(width, kSumChunk)};
  const auto dense = quads > 1 ? AddNormKernel<T, false, 4> : AddNormKernel<T, false, 1>;
  stream.Launch("AddNorm", routed ? AddNormKernel<T, true, 1> : dense, shape,
                Params{args, BytesToPrefetch(stream, shape, int64_t{width} * sizeof(float))});
}

}  // namespace

void AddNorm(Stream& stream, const AddNormArgs& args) {
  (args.x.dtype == DType::kBf16 ? Launch<Bf16> : Launch<float>)(stream, args);
}

}  // namespace lockstep::cuda
