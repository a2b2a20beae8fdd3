// All that lies between the q, k and v projection and attention, in one launch: the norms, the
// rotation and the write to the KV cache.
//
// Order and rounding: those of rms_norm.cu and rope.cu, as if each stored its result.
// Free to vary: which lanes have which head.

#include "kernels/cuda/prepare_qkv.cuh"

namespace lockstep::cuda {
namespace {

template <typename T>
__global__ void __launch_bounds__(kPrepareThreads) PrepareQkvKernel(PrepareQkvArgs args) {
  AwaitEarlierKernels();
  const int index = static_cast<int>(blockIdx.x) * kHeadsAtOnce + Thread() / kHeadLanes;
  const int token = index / QkvHeads(args);
  PrepareHead<T>(args, token, index % QkvHeads(args), token < args.q.rows,
                 *SharedMemory<SharedHeads>());
}

}  // namespace

void PrepareQkv(Stream& stream, const PrepareQkvArgs& args) {
  stream.Launch("PrepareQkv",
                args.q.dtype == DType::kBf16 ? PrepareQkvKernel<Bf16> : PrepareQkvKernel<float>,
                LaunchShape{.blocks = CeilDiv(args.q.rows * QkvHeads(args), kHeadsAtOnce),
                            .threads = kPrepareThreads,
                            .shared_bytes = sizeof(SharedHeads)},
                args);
}

}  // namespace lockstep::cuda
