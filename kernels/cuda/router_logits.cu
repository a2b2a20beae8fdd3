// The router's logits. If they are wanted, the last blocks to finish also choose the experts and
// sort the slots by expert, in the same launch.
//
// Order: each logit is a warp sum of fp32 fused multiply-adds. The bias is added last.
// Rounding: the logit is rounded to the output type.
// Free to vary: the tile, whether warps share a logit's chunks, and which block chooses.

#include <algorithm>

#include "kernels/cuda/arrival.cuh"
#include "kernels/cuda/dispatch.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/route.cuh"
#include "kernels/cuda/router_tile.cuh"

namespace lockstep::cuda {
namespace {

struct Params {
  FusedRouterArgs args;
  uint32_t* arrivals;  // for each tile of tokens, and then for all; null: logits alone
  bool dispatches;
  int prefetched_bytes;
};

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1) LogitsKernel(Params params) {
  PrefetchByGrid(params.args.logits.weight, params.prefetched_bytes);
  Tile::Compute(params.args.logits);
  if (params.arrivals == nullptr) return;
  uint32_t* shared = InRegister(SharedMemory<uint32_t>());
  if (!ArrivesLast(params.arrivals + Tile::Down(params.args.logits),
                   CeilDiv(params.args.logits.out.cols, Tile::kExperts), shared)) {
    return;
  }

  const RouteArgs& route = params.args.route;
  const int first = Tile::Down(params.args.logits) * Tile::kTokens;
  const int end = min(first + Tile::kTokens, route.logits.rows);
  // The shuffle tells the compiler that the warp stays together.
  const int warp = __shfl_sync(kAllLanes, Warp(), 0);
#pragma unroll 1
  for (int token = first + warp; token < end; token += Warps()) {
    RouteToken(route, token, shared + kQuad + warp * RouteWords(route));
  }
  const int token_tiles = CeilDiv(route.logits.rows, Tile::kTokens);
  if (params.dispatches && ArrivesLast(params.arrivals + token_tiles, token_tiles, shared)) {
    DispatchByBlock(params.args.dispatch, shared + kQuad);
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

// How far a launch gets.
enum class Stage : uint8_t { kLogits, kRoutes, kRows };

template <typename Tile>
Stage LaunchTiles(Stream& stream, const char* name, const FusedRouterArgs& args) {
  const auto bytes_with = [](int words) { return sizeof(uint32_t) * (kQuad + words); };
  const size_t route_bytes = bytes_with(Tile::kThreads / kWarpSize * RouteWords(args.route));
  const size_t dispatch_bytes = bytes_with(DispatchWords(args.dispatch));
  constexpr size_t kSharedBytes = sizeof(typename Tile::Shared);
  const bool routes = args.route.rule.top_k > 0 && args.logits.x.rows <= kMaxFusedRows &&
                      route_bytes <= kSharedBytes;
  const bool dispatches = routes && args.dispatch.num_experts > 0 && dispatch_bytes <= kSharedBytes;
  const LaunchShape shape{.blocks = Tile::Count(args.logits),
                          .threads = Tile::kThreads,
                          .shared_bytes = kSharedBytes,
                          .spreads = Tile::kTokens > 4};
  const int64_t weight_bytes = int64_t{args.logits.out.cols} * args.logits.x.cols * sizeof(float);
  stream.Launch(name, LogitsKernel<Tile>, shape,
                Params{args, routes ? stream.workspace().counters : nullptr, dispatches,
                       BytesToPrefetch(stream, shape, weight_bytes)});
  return dispatches ? Stage::kRows : routes ? Stage::kRoutes : Stage::kLogits;
}

// Larger tiles reuse their loads, but only many tokens fill the GPU with them.
template <typename T>
Stage Launch(Stream& stream, const FusedRouterArgs& args) {
  using Small = RouterTile<T, 1, 1, 2, 2, 1024, 5>;
  using Medium = RouterTile<T, 2, 4, 4, 2, 512, 3>;
  using Large = RouterTile<T, 4, 8, 4, 2, 256, 3>;
  const RouterLogitsArgs& logits = args.logits;
  const int multiprocessors = stream.multiprocessors();
  if (logits.x.rows > Medium::kTokens && 2 * Large::Count(logits) >= multiprocessors) {
    return LaunchTiles<Large>(stream, "RouterLogits/32x32", args);
  }
  if (logits.x.rows > Small::kTokens && 5 * Medium::Count(logits) >= multiprocessors) {
    return LaunchTiles<Medium>(stream, "RouterLogits/16x16", args);
  }
  const int chunks = CeilDiv(logits.x.cols, kSumChunk);
  if (args.route.rule.top_k > 0 || chunks <= 4 || 4 * Small::Count(logits) > multiprocessors) {
    return LaunchTiles<Small>(stream, "RouterLogits/4x4", args);
  }
  stream.Launch("RouterLogits/long", LongLogitsKernel<T>,
                LaunchShape{.blocks = logits.x.rows,
                            .blocks_y = logits.out.cols,
                            .threads = ThreadsFor(chunks, 1),
                            .shared_bytes = sizeof(float) * chunks},
                logits);
  return Stage::kLogits;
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
