// All that lies between the q, k and v projection and attention, in one launch: the norms, the
// rotation and the write to the KV cache.
//
// Order and rounding: those of rms_norm.cu and rope.cu, as if each stored its result.
// Free to vary: which lanes have which head.

#include "kernels/cuda/prepare_qkv.cuh"

namespace lockstep::cuda {
namespace {

template <typename T, int kDim>
__global__ void __launch_bounds__(kPrepareThreads) PrepareQkvKernel(PrepareQkvArgs args) {
  AwaitEarlierKernels();
  const int index = static_cast<int>(blockIdx.x) * kHeadsAtOnce + Thread() / kHeadLanes;
  const int token = index / QkvHeads(args);
  PrepareHead<T>(args, token, index % QkvHeads(args), token < args.q.rows,
                 *SharedMemory<SharedHeads<kDim>>());
}

template <int kDim>
void Launch(Stream& stream, const PrepareQkvArgs& args) {
  stream.Launch(
      kDim > kUsualHeadDim ? "PrepareQkv/wide" : "PrepareQkv",
      args.q.dtype == DType::kBf16 ? PrepareQkvKernel<Bf16, kDim> : PrepareQkvKernel<float, kDim>,
      LaunchShape{.blocks = CeilDiv(args.q.rows * QkvHeads(args), kHeadsAtOnce),
                  .threads = kPrepareThreads,
                  .shared_bytes = sizeof(SharedHeads<kDim>)},
      args);
}

}  // namespace

void PrepareQkv(Stream& stream, const PrepareQkvArgs& args) {
  (args.head_dim <= kUsualHeadDim ? Launch<kUsualHeadDim> : Launch<kMaxHeadDim>)(stream, args);
}

}  // namespace lockstep::cuda
