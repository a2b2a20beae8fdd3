// Chooses the entries that each query attends to. One kernel scores a group of queries into the
// workspace, and another finds each one's best by a radix select and lists them in ascending order.
//
// Order: a head's dot product takes k16 steps along the key, or in fp32 is a chain of fused
//   multiply-adds. The heads are four such chains, one in each lane that holds a key's row, and
//   these are added in pairs.
// Rounding: that of fp32 alone.
// Free to vary: the groups, which thread block has which keys, the KV blocks, and the order of the
//   atomics.

#include <algorithm>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/quad.cuh"
#include "kernels/cuda/radix_select.cuh"
#include "kernels/cuda/shared_tile.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kTileKeys = kTileThreads;  // a thread looks up one
constexpr int kChunks = kMaxIndexDim / 8;

struct Params {
  SelectArgs args;
  int first_token;  // of the group; blockIdx.x counts from it
  float* scores;
  int stride;  // from one query's scores to the next's

  __device__ __forceinline__ int Token() const {
    return first_token + static_cast<int>(blockIdx.x);
  }
  __device__ __forceinline__ int Visible() const {
    return args.keys.Visible(args.places.positions[Token()]);
  }
  __device__ __forceinline__ float* Scores() const { return scores + int64_t{stride} * blockIdx.x; }
  // The entries that need a score: none if all are taken.
  __device__ __forceinline__ int Contested() const {
    const int visible = Visible();
    if (visible <= args.top_k) return 0;
    if (visible > stride) __trap();  // Select says why no context gets here.
    return visible;
  }
};

__device__ __forceinline__ float AddHead(float sum, float weight, float product) {
  return fmaf(weight, product > 0 ? product : 0.0f, sum);
}

// Sixteen heads. Zeros stand in for those that do not exist, and add nothing.
struct HeadBlock {
  SharedTile<16, kChunks> q;
  alignas(128) FloatPair weights[8];
};

struct ScoreShared {
  SharedTile<kTileKeys, kChunks> keys;

  __device__ __forceinline__ HeadBlock& heads(int block) {
    return reinterpret_cast<HeadBlock*>(this + 1)[block];
  }
};

constexpr size_t ScoreBytes(int heads) {
  return sizeof(ScoreShared) + sizeof(HeadBlock) * CeilDiv(heads, 16);
}
static_assert(ScoreBytes(SelectArgs::kMaxHeads) <= kPortableSharedBytes);

__device__ __forceinline__ void StartHeads(const SelectArgs& args, int token, ScoreShared& shared) {
  const int heads = args.weights.cols;
  const int dim = args.keys.rows.cols;
  for (int block = 0; 16 * block < heads; ++block) {
    const int head = 16 * block + RowInPass();
    const auto* q = static_cast<const Chunk*>(args.q.Address(token, min(head, heads - 1) * dim));
    shared.heads(block).q.CopyRow(0, q + ChunkInLine(), head < heads, dim / 8);
    if (ChunkInLine() != 0) continue;
    reinterpret_cast<float*>(shared.heads(block).weights)[RowInPass()] =
        head < heads ? args.weights.Get(token, head) : 0.0f;
  }
}

// The warp gathers its 32 keys, of which each lane names one's row, or kNoRow.
__device__ __forceinline__ void StartKeys(const Matrix& keys, int row, ScoreShared& shared) {
  const int chunk = Lane() % kChunks;
#pragma unroll 4
  for (int key = Lane() / kChunks; key < kWarpSize; key += kWarpSize / kChunks) {
    const int from = __shfl_sync(kAllLanes, row, key);
    const bool exists = from != kNoRow && 8 * chunk < keys.cols;
    CopyAsync(shared.keys.At(Warp() * kWarpSize + key, chunk),
              exists ? keys.Address(from, 8 * chunk) : keys.data, exists);
  }
  CommitCopies();
}

// A warp's 32 keys as A fragments. The heads are the columns, so that a lane adds its own.
class WarpKeys {
 public:
  __device__ __forceinline__ WarpKeys(ScoreShared& shared, int dim) : steps_(dim / 16) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step >= steps_) continue;
#pragma unroll
      for (int m = 0; m < 2; ++m) shared.keys.LoadA(keys_[step][m], 2 * Warp() + m, step);
    }
  }

  __device__ __forceinline__ void AddHeads(HeadBlock& heads) {
    float products[2][2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step >= steps_) continue;
      uint32_t q[4];
      heads.q.LoadB(q, 0, step);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        Mma(products[m][0], keys_[step][m], q[0], q[1]);
        Mma(products[m][1], keys_[step][m], q[2], q[3]);
      }
    }
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const FloatPair weights = heads.weights[(8 * n + FragmentCol()) / 2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &products[i / 2][n][i % 2 * 2];
        sums_[i] = AddHead(AddHead(sums_[i], weights.first, pair[0]), weights.second, pair[1]);
      }
    }
  }

  __device__ __forceinline__ void Store(float* scores, int count) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float score = SumOverFourLanes(sums_[i]);
      if (FragmentCol() == 0 && FragmentRow(i) < count) scores[FragmentRow(i)] = score;
    }
  }

 private:
  static constexpr int kSteps = kMaxIndexDim / 16;

  int steps_;
  uint32_t keys_[kSteps][2][4] = {};
  float sums_[4] = {};  // of every eighth key
};

// A query's blocks take its tiles in turn. Once a tile is in registers the next takes its place.
__global__ void __launch_bounds__(kTileThreads, 3) ScoreBf16Kernel(Params params) {
  AwaitEarlierKernels();
  const SelectArgs& args = params.args;
  const int count = params.Contested();
  if (static_cast<int>(blockIdx.y) * kTileKeys >= count) return;
  ScoreShared& shared = *SharedMemory<ScoreShared>();
  const int step = static_cast<int>(gridDim.y) * kTileKeys;
  const auto look_up = [&](int first) {
    if (first + Lane() >= count) return kNoRow;
    return args.keys.RowOf(args.places, params.Token(), first + Lane());
  };

  int first = static_cast<int>(blockIdx.y) * kTileKeys + Warp() * kWarpSize;
  StartHeads(args, params.Token(), shared);
  StartKeys(args.keys.rows, look_up(first), shared);
  int next_row = look_up(first + step);
  WaitForCopies<0>();
  __syncthreads();
  for (; first < count; first += step) {
    WarpKeys keys(shared, args.keys.rows.cols);
    __syncwarp();
    if (first + step < count) StartKeys(args.keys.rows, next_row, shared);
    next_row = look_up(first + 2 * step);
    for (int block = 0; 16 * block < args.weights.cols; ++block) keys.AddHeads(shared.heads(block));
    keys.Store(params.Scores() + first, count - first);
    WaitForCopies<0>();
    __syncwarp();
  }
}

// A thread a key. It serves checks against other implementations.
__global__ void __launch_bounds__(kTileThreads) ScoreF32Kernel(Params params) {
  AwaitEarlierKernels();
  const SelectArgs& args = params.args;
  const int token = params.Token();
  const int count = params.Contested();
  const int heads = args.weights.cols;
  const int quads = args.keys.rows.cols / kQuad;
  const auto* q = static_cast<const Quad*>(args.q.Address(token));
  for (int entry = static_cast<int>(blockIdx.y) * kTileKeys + Thread(); entry < count;
       entry += static_cast<int>(gridDim.y) * kTileKeys) {
    const auto* key = static_cast<const Quad*>(
        args.keys.rows.Address(args.keys.RowOf(args.places, token, entry)));
    const auto lane_sum = [&](int lane) {
      float sum = 0;
      for (int head = 2 * lane; head < heads; head += head % 2 == 0 ? 1 : 7) {
        sum = AddHead(sum, args.weights.Get(token, head), Dot(q + head * quads, key, quads));
      }
      return sum;
    };
    params.Scores()[entry] = (lane_sum(0) + lane_sum(1)) + (lane_sum(2) + lane_sum(3));
  }
}

// A block a query.
__global__ void __launch_bounds__(kMaxThreads) ChooseKernel(Params params) {
  AwaitEarlierKernels();
  const int top_k = params.args.top_k;
  int32_t* selected = params.args.selected + int64_t{params.Token()} * top_k;
  const Row<float> row{params.Scores(), params.Contested()};
  if (row.size == 0) {
    const int visible = params.Visible();
    for (int i = Thread(); i < top_k; i += Threads()) selected[i] = i < visible ? i : kNoRow;
    return;
  }
  SelectShared& shared = *SharedMemory<SelectShared>();
  const uint64_t floor = TopKFloor(shared, row, top_k);

  // Each warp has a run of the entries. It counts its chosen ones to learn where they go.
  const int per_warp = CeilDiv(row.size, Threads()) * kWarpSize;
  const int end = min((Warp() + 1) * per_warp, row.size);
  uint64_t chosen = 0;
  row.ForEach(Warp() * per_warp + Lane(), end, kWarpSize,
              [&](int entry, float score) { chosen += RankOf(entry, score) >= floor; });
  selected += LayOut(shared, chosen).warp_start;
#pragma unroll 4
  for (int first = Warp() * per_warp; first < end; first += kWarpSize) {
    const int entry = first + Lane();
    const bool mine = entry < end && RankOf(entry, row.values[entry]) >= floor;
    const uint32_t lanes = __ballot_sync(kAllLanes, mine);
    if (mine) selected[__popc(lanes & ((1u << Lane()) - 1))] = entry;
    selected += __popc(lanes);
  }
}

}  // namespace

void Select(Stream& stream, const SelectArgs& args) {
  // The workspace of an 8 GB GPU holds the scores of four million entries, which is more than a
  // context has. A greater bound is cut to what fits, and a query beyond that is a fault.
  const Workspace workspace = stream.workspace();
  const size_t room = workspace.bytes / sizeof(float);
  const int max_entries = args.keys.Visible(args.places.max_length - 1);
  const bool scores = max_entries > args.top_k;
  const auto stride =
      static_cast<int>(std::min<size_t>(std::clamp(max_entries, 1, kMaxRanked), room));
  const int group = scores ? static_cast<int>(room / stride) : args.q.rows;
  const bool bf16 = args.q.dtype == DType::kBf16;

  for (int first = 0; first < args.q.rows; first += group) {
    const Params params{args, first, static_cast<float*>(workspace.data), stride};
    const int queries = std::min(group, args.q.rows - first);
    if (scores) {
      // A few waves of blocks, however far `max_length` is above every position.
      constexpr int kBlocksPerMultiprocessor = 8;
      const int parts = CeilDiv(kBlocksPerMultiprocessor * stream.multiprocessors(), queries);
      stream.Launch(bf16 ? "Select/bf16" : "Select/f32", bf16 ? ScoreBf16Kernel : ScoreF32Kernel,
                    LaunchShape{.blocks = queries,
                                .blocks_y = std::min(parts, CeilDiv(stride, kTileKeys)),
                                .threads = kTileThreads,
                                .shared_bytes = bf16 ? ScoreBytes(args.weights.cols) : 0},
                    params);
    }
    stream.Launch("Select/choose", ChooseKernel,
                  LaunchShape{.blocks = queries,
                              .threads = ThreadsFor(stride, 16 * kWarpSize),
                              .shared_bytes = sizeof(SelectShared)},
                  params);
  }
}

}  // namespace lockstep::cuda
