// Adds up each token's expert outputs.
//
// Order: a chain of fp32 fused multiply-adds from +0, in ascending expert id.
// Rounding: the sum is rounded to the output type.
// Free to vary: which thread has which column, and where the experts' rows lie.

#include "kernels/cuda/combine.cuh"

namespace lockstep::cuda {
namespace {

template <typename T>
__global__ void CombineKernel(CombineArgs args) {
  AwaitEarlierKernels();
  const int token = static_cast<int>(blockIdx.x);
  Term* terms = SharedMemory<Term>();
  SortTerms(args, token, terms);
  __syncthreads();

  const int col = QuadOfThread() * kQuad;
  if (col >= args.out.cols) return;
  StoreQuad(args.out, token, col, args.out.cols, SumTerms<T>(args, terms, col));
}

}  // namespace

void Combine(Stream& stream, const CombineArgs& args) {
  LaunchShape shape = QuadGrid(args.out.rows, CeilDiv(args.out.cols, kQuad));
  shape.shared_bytes = sizeof(Term) * args.top_k;
  stream.Launch("Combine",
                args.out.dtype == DType::kBf16 ? CombineKernel<Bf16> : CombineKernel<float>, shape,
                args);
}

}  // namespace lockstep::cuda
