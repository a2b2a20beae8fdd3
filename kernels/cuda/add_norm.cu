// The end of a sublayer and the start of the next in one launch, a block a token: the experts'
// combination, the residual addition and the norm.
//
// Order and rounding: those of combine.cu, elementwise.cu and rms_norm.cu, as if each stored.
// Free to vary: the number of warps.

#include "kernels/cuda/combine.cuh"
#include "kernels/cuda/rms_norm.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWidestBlock = 512;

template <typename T>
__device__ __forceinline__ Quad LoadResult(const AddNormArgs& args, const Term* terms, int row,
                                           int col) {
  const bool has_dense = args.dense.cols > 0;
  const Quad dense =
      has_dense ? LoadWholeQuad(static_cast<const T*>(args.dense.Address(row, col))) : Quad{};
  if (args.routed.top_k == 0) return dense;
  Quad sum = SumTerms<T>(args.routed, terms, col);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    sum[i] = RoundTo(args.x.dtype, sum[i]);
    if (has_dense) sum[i] = RoundTo(args.x.dtype, sum[i] + dense[i]);
  }
  return sum;
}

template <typename T>
__global__ void __launch_bounds__(kWidestBlock) AddNormKernel(AddNormArgs args) {
  AwaitEarlierKernels();
  const int row = static_cast<int>(blockIdx.x);
  const int width = args.x.cols;
  const DType dtype = args.x.dtype;
  const T* x = static_cast<const T*>(args.x.Address(row));
  Term* terms = SharedMemory<Term>();
  auto* chunk_sums = reinterpret_cast<float*>(terms + args.routed.top_k);
  if (args.routed.top_k > 0) {
    SortTerms(args.routed, row, terms);
    __syncthreads();
  }

  for (int col = Thread() * kQuad; col < width; col += Threads() * kQuad) {
    Quad sum = LoadWholeQuad(x + col);
    const Quad result = LoadResult<T>(args, terms, row, col);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) sum[i] += RoundTo(dtype, result[i] * args.multiplier);
    StoreQuad(args.x, row, col, width, sum);
  }
  __syncthreads();  // A warp sum deals the row out differently.

  const float inverse =
      InverseRms(WarpSumByBlock(x, width, chunk_sums, AddSquare()), width, args.epsilon);
  for (int col = Thread() * kQuad; col < width; col += Threads() * kQuad) {
    const Quad weight = LoadQuad(args.weight, col, width);
    StoreQuad(args.out, row, col, width,
              Normalized(LoadWholeQuad(x + col), weight, inverse,
                         args.high_precision ? DType::kF32 : dtype));
  }
}

}  // namespace

void AddNorm(Stream& stream, const AddNormArgs& args) {
  const int width = args.x.cols;
  const size_t shared_bytes =
      sizeof(Term) * (args.routed.top_k + 1) + sizeof(float) * CeilDiv(width, kSumChunk);
  stream.Launch(
      "AddNorm", args.x.dtype == DType::kBf16 ? AddNormKernel<Bf16> : AddNormKernel<float>,
      LaunchShape{.blocks = args.x.rows,
                  .threads = ThreadsFor(width, kQuad * kWarpSize, kWidestBlock / kWarpSize),
                  .shared_bytes = shared_bytes},
      args);
}

}  // namespace lockstep::cuda
