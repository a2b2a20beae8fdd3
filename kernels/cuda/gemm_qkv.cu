// The q, k and v projection and PrepareQkv in one launch, for the few rows of a decode.
//
// A section is a run of columns that holds whole tiles and whole heads. For each tile of rows, the
// last of a section's blocks to finish prepares its heads. Columns after v are only stored.
//
// Order and rounding: those of gemm_bf16.cu and prepare_qkv.cu.
// Free to vary: what those leave free, and which block prepares a head.

#include <numeric>

#include "kernels/cuda/arrival.cuh"
#include "kernels/cuda/gemm_bf16.cuh"
#include "kernels/cuda/prepare_qkv.cuh"

namespace lockstep::cuda {
namespace {

static_assert(kPrepareThreads == kTileThreads);

struct Params {
  GemmParams plan;
  PrepareQkvArgs prepare;
  int section_cols;
  uint32_t* arrivals;  // [section][tile of rows]
};

// It takes the place of the GEMM's shared memory.
template <int kDim>
struct Shared {
  SharedHeads<kDim> heads;
  uint32_t arrives_last;
};

template <typename T, int kDim>
__global__ void __launch_bounds__(T::kThreads,
                                  kDim > kUsualHeadDim ? 2 : T::kBlocksPerMultiprocessor)
    GemmQkvKernel(Params params) {
  static_assert(sizeof(Shared<kDim>) <= sizeof(typename T::Shared));
  if (blockIdx.x == 0 && params.prepare.q_norm != nullptr && params.plan.prefetched_bytes > 0) {
    const int bytes = params.prepare.head_dim * static_cast<int>(sizeof(float));
    PrefetchByGrid(params.prepare.q_norm, bytes);
    PrefetchByGrid(params.prepare.k_norm, bytes);
  }
  const OutputTile tile = BeginTileEarly<T::kRows, T::kCols>(params.plan);
  MultiplyTile(T(), params.plan.gemm, tile);

  const int dim = params.prepare.head_dim;
  const int qkv_cols = params.prepare.q.cols + params.prepare.k.cols + params.prepare.v.cols;
  if (tile.first_col >= qkv_cols) return;
  auto& shared = *SharedMemory<Shared<kDim>>();
  const int section = tile.first_col / params.section_cols;
  const int first_col = section * params.section_cols;
  const int cols = min(params.section_cols, qkv_cols - first_col);
  uint32_t* counter = params.arrivals + section * params.plan.row_tiles + tile.first_row / T::kRows;
  const bool last = ArrivesLast(counter, CeilDiv(cols, T::kCols), &shared.arrives_last);
  if (!last || Thread() >= kPrepareThreads) return;

  const int heads = cols / dim;
  for (int first = 0; first < tile.rows * heads; first += kHeadsAtOnce) {
    const int index = first + Thread() / kHeadLanes;
    PrepareHead<Bf16>(params.prepare, tile.first_row + index / heads,
                      first_col / dim + index % heads, index < tile.rows * heads, shared.heads);
  }
}

}  // namespace

void GemmQkv(Stream& stream, const Gemm& gemm, GemmTile tile, const PrepareQkvArgs& prepare) {
  const int section_cols = std::lcm(tile.cols, prepare.head_dim);
  const int counters = GridOf(gemm, tile).row_tiles * CeilDiv(gemm.out.cols, section_cols);
  if (gemm.out.rows > kMaxFusedRows || counters > Workspace::kCounters) {
    GemmBf16(stream, gemm, tile);
    return PrepareQkv(stream, prepare);
  }
  WithBf16Tile(tile, [&]<typename T>(T /*type*/) {
    static const std::string name = "GemmQkv/" + tile.Name();
    static const std::string wide_name = name + "/wide";
    const bool wide = prepare.head_dim > kUsualHeadDim;
    const auto [shape, plan] = PlanBf16Gemm<T>(stream, gemm);
    stream.Launch((wide ? wide_name : name).c_str(),
                  wide ? GemmQkvKernel<T, kMaxHeadDim> : GemmQkvKernel<T, kUsualHeadDim>, shape,
                  Params{plan, prepare, section_cols, stream.workspace().counters});
  });
}

}  // namespace lockstep::cuda
