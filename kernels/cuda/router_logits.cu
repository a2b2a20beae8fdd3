// The router's logits. If they are wanted, the last blocks to finish also choose the experts and
// sort the slots by expert, in the same launch.
//
// Order: each logit is a warp sum of fp32 fused multiply-adds. The bias is added last.
// Rounding: the logit is rounded to the output type.
// Free to vary: how many logits a warp computes at once, whether warps share a logit's chunks, and
//   which block chooses.

#include <algorithm>

#include "kernels/cuda/arrival.cuh"
#include "kernels/cuda/dispatch.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/route.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

struct Params {
  FusedRouterArgs args;
  uint32_t* arrivals;  // for each tile of tokens, and then for all; null: logits alone
  bool dispatches;
  int prefetched_lines;
};

__device__ __forceinline__ void StoreLogit(const RouterLogitsArgs& args, int token, int expert,
                                           float sum) {
  args.out.Set(token, expert, args.bias != nullptr ? sum + args.bias[expert] : sum);
}

// A warp computes kTokens x kExperts logits. A block's warps share their tokens, through L1.
template <typename T, int kTokens, int kExperts>
__device__ __forceinline__ void ComputeLogits(const RouterLogitsArgs& args) {
  static_assert(kTokens * kExperts <= kWarpSize, "a lane keeps the total of one logit");
  const int first_token = static_cast<int>(blockIdx.x) * kTokens;
  const int first_expert = (static_cast<int>(blockIdx.y) * kWarps + Warp()) * kExperts;
  if (first_expert >= args.out.cols) return;

  // Beyond an edge the last row is read again, and the result dropped.
  const T* x[kTokens];
  const float* weight[kExperts];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    x[t] = static_cast<const T*>(args.x.Address(min(first_token + t, args.x.rows - 1)));
  }
#pragma unroll
  for (int e = 0; e < kExperts; ++e) {
    weight[e] = args.weight + int64_t{min(first_expert + e, args.out.cols - 1)} * args.x.cols;
  }

  float total = 0;
  for (int chunk = 0; chunk < args.x.cols; chunk += kSumChunk) {
    const int end = min(chunk + kSumChunk, args.x.cols);
    float sums[kTokens][kExperts] = {};
#pragma unroll(kTokens == 1 ? 16 : 2)
    for (int i = chunk + Lane(); i < end; i += kWarpSize) {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
#pragma unroll
        for (int e = 0; e < kExperts; ++e) {
          sums[t][e] = fmaf(ToFloat(x[t][i]), weight[e][i], sums[t][e]);
        }
      }
    }
#pragma unroll
    for (int logit = 0; logit < kTokens * kExperts; ++logit) {
      const float sum = Butterfly(sums[logit / kExperts][logit % kExperts]);
      if (logit == Lane()) total += sum;
    }
  }

  const int token = first_token + Lane() / kExperts;
  const int expert = first_expert + Lane() % kExperts;
  if (Lane() < kTokens * kExperts && token < args.x.rows && expert < args.out.cols) {
    StoreLogit(args, token, expert, total);
  }
}

// Asking for only four blocks an SM leaves registers for many loads in flight.
template <typename T, int kTokens, int kExperts>
__global__ void __launch_bounds__(kThreads, 4) LogitsKernel(Params params) {
  PrefetchByGrid(params.args.logits.weight, params.prefetched_lines);
  AwaitEarlierKernels();
  ComputeLogits<T, kTokens, kExperts>(params.args.logits);
  if (params.arrivals == nullptr) return;
  uint32_t* shared = SharedMemory<uint32_t>();
  if (!ArrivesLast(params.arrivals + blockIdx.x, gridDim.y, shared)) return;

  const RouteArgs& route = params.args.route;
  const int first = static_cast<int>(blockIdx.x) * kTokens;
  const int end = min(first + kTokens, route.logits.rows);
  for (int token = first + Warp(); token < end; token += kWarps) {
    RouteToken(route, token, shared + 1 + Warp() * RouteWords(route));
  }
  if (params.dispatches && ArrivesLast(params.arrivals + gridDim.x, gridDim.x, shared)) {
    DispatchByBlock(params.args.dispatch, shared + 1);
  }
}

// A block for each logit. The few logits of a long row, such as those of hyper-connections, would
// leave most of the GPU idle behind one warp each.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads) LongLogitsKernel(RouterLogitsArgs args) {
  AwaitEarlierKernels();
  const int token = static_cast<int>(blockIdx.x);
  const int expert = static_cast<int>(blockIdx.y);
  const T* x = static_cast<const T*>(args.x.Address(token));
  const float* weight = args.weight + int64_t{expert} * args.x.cols;
  const float total = SumChunksByBlock(args.x.cols, SharedMemory<float>(), [&](int chunk) {
    const int end = min((chunk + 1) * kSumChunk, args.x.cols);
    float sum = 0;
#pragma unroll 16
    for (int i = chunk * kSumChunk + Lane(); i < end; i += kWarpSize) {
      sum = fmaf(ToFloat(x[i]), weight[i], sum);
    }
    return Butterfly(sum);
  });
  if (Thread() == 0) StoreLogit(args, token, expert, total);
}

template <int kTokens, int kExperts>
LaunchShape GridOf(const RouterLogitsArgs& args) {
  return {.blocks = CeilDiv(args.x.rows, kTokens),
          .blocks_y = CeilDiv(args.out.cols, kWarps * kExperts),
          .threads = kThreads};
}

// How far a launch gets.
enum class Stage : uint8_t { kLogits, kRoutes, kRows };

template <typename T>
Stage Launch(Stream& stream, const FusedRouterArgs& args) {
  // Tiles reuse their loads, but only many tokens fill the GPU with them.
  LaunchShape shape = GridOf<8, 4>(args.logits);
  const bool tiled =
      args.logits.x.rows >= 8 && shape.blocks * shape.blocks_y >= stream.multiprocessors();
  if (!tiled) shape = GridOf<1, 1>(args.logits);

  const int chunks = CeilDiv(args.logits.x.cols, kSumChunk);
  if (!tiled && args.route.rule.top_k == 0 && chunks > kWarps) {
    stream.Launch("RouterLogits/long", LongLogitsKernel<T>,
                  LaunchShape{.blocks = args.logits.x.rows,
                              .blocks_y = args.logits.out.cols,
                              .threads = ThreadsFor(chunks, 1),
                              .shared_bytes = sizeof(float) * chunks},
                  args.logits);
    return Stage::kLogits;
  }

  const auto bytes_with = [](int words) { return sizeof(uint32_t) * (1 + words); };
  const size_t route_bytes = bytes_with(kWarps * RouteWords(args.route));
  const size_t dispatch_bytes = bytes_with(DispatchWords(args.dispatch));
  const bool routes = args.route.rule.top_k > 0 && shape.blocks < Workspace::kCounters &&
                      route_bytes <= kDefaultSharedBytes;
  const bool dispatches = routes && args.dispatch.num_experts > 0 &&
                          args.dispatch.tokens <= kMaxFusedRows &&
                          dispatch_bytes <= kDefaultSharedBytes;
  shape.shared_bytes = std::max(routes ? route_bytes : 0, dispatches ? dispatch_bytes : 0);
  const int64_t weight_bytes = int64_t{args.logits.out.cols} * args.logits.x.cols * sizeof(float);
  stream.Launch(tiled ? "RouterLogits/tiled" : "RouterLogits/single",
                tiled ? LogitsKernel<T, 8, 4> : LogitsKernel<T, 1, 1>, shape,
                Params{args, routes ? stream.workspace().counters : nullptr, dispatches,
                       LinesToPrefetch(stream, shape, weight_bytes)});
  return dispatches ? Stage::kRows : routes ? Stage::kRoutes : Stage::kLogits;
}

Stage Launch(Stream& stream, const FusedRouterArgs& args) {
  return args.logits.x.dtype == DType::kBf16 ? Launch<Bf16>(stream, args)
                                             : Launch<float>(stream, args);
}

}  // namespace

void RouterLogits(Stream& stream, const RouterLogitsArgs& args) {
  Launch(stream, {.logits = args});
}

void FusedRouter(Stream& stream, const FusedRouterArgs& args) {
  // Without tokens nothing is launched, and the offsets must still be written.
  const Stage reached = args.logits.x.rows > 0 ? Launch(stream, args) : Stage::kRoutes;
  if (reached < Stage::kRoutes) Route(stream, args.route);
  if (reached < Stage::kRows) Dispatch(stream, args.dispatch);
}

}  // namespace lockstep::cuda
