// Hyper-connections: reading a sublayer's input from the residual streams, and writing its result.
//
// Order: the squares are a warp sum of fused multiply-adds. A sum over the streams, or along a row
//   or a column of the matrix, runs upward from +0.
// Rounding: coefficients are fp32, and are rounded to the streams' type where those are written.
//   The rest is as kernels/hyper_connection_ops.h writes it.
// Free to vary: the number of warps, and which thread has which channel or coefficient.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/rms_norm.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWidestBlock = 512;

// A square matrix in shared memory, of which each lane of a warp owns an element or two.
class MixingMatrix {
 public:
  __device__ __forceinline__ MixingMatrix(float* elements, int n) : elements_(elements), n_(n) {
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      row_[i] = Index(i) / n * n;
      col_[i] = Index(i) % n;
    }
  }

  __device__ __forceinline__ void Sinkhorn(const HyperConnectionRule& rule) const {
    Update([&](int i, float x) {
      float max = -kInfinity;
      for (int j = 0; j < n_; ++j) max = fmaxf(max, elements_[row_[i] + j]);
      return Exp(x - max);
    });
    Update([&](int i, float x) { return x / Sum(row_[i], 1) + rule.epsilon; });
    for (int round = 0; round < rule.sinkhorn_rounds; ++round) {
      if (round > 0) Update([&](int i, float x) { return x / (Sum(row_[i], 1) + rule.epsilon); });
      Update([&](int i, float x) { return x / (Sum(col_[i], n_) + rule.epsilon); });
    }
  }

 private:
  static constexpr int kOwned = kMaxStreams * kMaxStreams / kWarpSize;

  static __device__ __forceinline__ int Index(int i) { return i * kWarpSize + Lane(); }

  __device__ __forceinline__ float Sum(int first, int step) const {
    float sum = 0;
    for (int j = 0; j < n_; ++j) sum += elements_[first + j * step];
    return sum;
  }

  // Replaces all elements at once, each by formula(which of its lane's it is, its value).
  template <typename Formula>
  __device__ __forceinline__ void Update(Formula formula) const {
    float updated[kOwned] = {};
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      if (Index(i) < n_ * n_) updated[i] = formula(i, elements_[Index(i)]);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      if (Index(i) < n_ * n_) elements_[Index(i)] = updated[i];
    }
    __syncwarp();
  }

  float* elements_;
  int n_;
  int row_[kOwned];  // where the element's row starts, and its column
  int col_[kOwned];
};

// A block a token.
template <typename T>
__global__ void __launch_bounds__(kWidestBlock) ReadStreamsKernel(ReadStreamsArgs args) {
  AwaitEarlierKernels();
  const int token = static_cast<int>(blockIdx.x);
  const int n = args.rule.streams;
  const int count = args.coefficients.cols;
  const T* x = static_cast<const T*>(args.x.Address(token));
  auto* coefficients = static_cast<float*>(args.coefficients.Address(token));
  float* shared = SharedMemory<float>();

  const float squares = WarpSumByBlock(x, args.x.cols, shared + count, AddSquare());
  const float inverse = InverseRms(squares, args.x.cols, args.norm_epsilon);
  for (int i = Thread(); i < count; i += Threads()) {
    const int part = min(i / n, 2);
    const float logit = fmaf(coefficients[i] * inverse, args.scale[part], args.base[i]);
    shared[i] = part == 0   ? Sigmoid(logit) + args.rule.epsilon
                : part == 1 ? 2.0f * Sigmoid(logit)
                            : logit;
  }
  __syncthreads();

  // The iteration is a long chain, so its warp leaves the streams to the others.
  if (Warp() == 0) {
    if (count > n) MixingMatrix(shared + 2 * n, n).Sinkhorn(args.rule);
    for (int i = Lane(); i < count; i += kWarpSize) coefficients[i] = shared[i];
    return;
  }
  const int width = args.out.cols;
  const int step = (Threads() - kWarpSize) * kQuad;
  for (int col = (Thread() - kWarpSize) * kQuad; col < width; col += step) {
    Quad sum{};
#pragma unroll 4
    for (int stream = 0; stream < n; ++stream) {
      const Quad values = LoadWholeQuad(x + stream * width + col);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) sum[i] = fmaf(shared[stream], values[i], sum[i]);
    }
    StoreQuad(args.out, token, col, width, sum);
  }
}

// A thread has the same quad of every stream, since they are mixed in place.
template <typename T>
__global__ void WriteStreamsKernel(WriteStreamsArgs args) {
  AwaitEarlierKernels();
  const int token = static_cast<int>(blockIdx.x);
  const int col = QuadOfThread() * kQuad;
  const int width = args.delta.cols;
  if (col >= width) return;
  const int n = args.x.cols / width;
  const auto* coefficients = static_cast<const float*>(args.coefficients.Address(token));
  const auto round = [&](float value) { return RoundTo(args.x.dtype, value); };

  const T* x = static_cast<const T*>(args.x.Address(token, col));
  const Quad delta = LoadWholeQuad(static_cast<const T*>(args.delta.Address(token, col)));
  Quad streams[kMaxStreams];
#pragma unroll
  for (int from = 0; from < kMaxStreams; ++from) {
    streams[from] = from < n ? LoadWholeQuad(x + from * width) : Quad{};
  }
  for (int to = 0; to < n; ++to) {
    Quad mixed{};
#pragma unroll
    for (int from = 0; from < kMaxStreams; ++from) {
      if (from >= n) continue;
      const float share = round(coefficients[(2 + from) * n + to]);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) mixed[i] = fmaf(share, streams[from][i], mixed[i]);
    }
    const float gate = round(coefficients[n + to]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) mixed[i] = round(gate * delta[i]) + round(mixed[i]);
    StoreQuad(args.x, token, to * width + col, args.x.cols, mixed);
  }
}

}  // namespace

void ReadStreams(Stream& stream, const ReadStreamsArgs& args) {
  const int floats = args.coefficients.cols + CeilDiv(args.x.cols, kSumChunk);
  const int mixers = ThreadsFor(args.out.cols, kQuad * kWarpSize, kWidestBlock / kWarpSize - 1);
  stream.Launch("ReadStreams",
                args.x.dtype == DType::kBf16 ? ReadStreamsKernel<Bf16> : ReadStreamsKernel<float>,
                LaunchShape{.blocks = args.x.rows,
                            .threads = kWarpSize + mixers,
                            .shared_bytes = sizeof(float) * floats},
                args);
}

void WriteStreams(Stream& stream, const WriteStreamsArgs& args) {
  stream.Launch("WriteStreams",
                args.x.dtype == DType::kBf16 ? WriteStreamsKernel<Bf16> : WriteStreamsKernel<float>,
                QuadGrid(args.x.rows, args.delta.cols / kQuad), args);
}

}  // namespace lockstep::cuda
