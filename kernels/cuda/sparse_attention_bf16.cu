// Attention over each query's own list of keys, on the tensor cores, for prefill and decode alike.
//
// A block takes 16 heads of one query as its rows. A tile of keys is gathered once, and serves as K
// and as V. A warp could not hold the numerators of a 512-wide value, so the warps divide the keys
// for the scores, exchange those, and divide the channels for the values.
//
// Order: that of attention_bf16.cu, with tiles and spans counted from the start of the list. The
//   sink joins the denominator last.
// Rounding: that of attention_bf16.cu.
// Free to vary: which heads share a tile, which warp has which key or channel, the KV blocks, and
//   whether one block walks a query's spans or each has its own.

#include <algorithm>

#include "kernels/cuda/attention_tile.cuh"
#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kHeads = 16;
constexpr int kWarps = kTileThreads / kWarpSize;
constexpr int kLineCols = 8 * kLineChunks;
constexpr int kLineSteps = kLineCols / 16;
// A warp owns every kWarps-th line: it loads their keys, and has their numerators.
constexpr int kValueLines = kMaxValueDim / kLineCols / kWarps;
constexpr int kFragments = kValueLines * kLineCols / 8;
static_assert(kKeyTile == 16 * kWarps, "a warp scores one block of keys");

// 64 channels. A launch has as many lines as the keys need, so one kernel serves every size.
struct Line {
  SharedTile<kHeads, kLineChunks> q;
  SharedTile<kKeyTile, kLineChunks> keys;
};

struct Shared {
  Quad scores[kKeyTile / 8][kWarpSize];  // as C fragments
  const Chunk* next_keys[kKeyTile];

  __device__ __forceinline__ Line& line(int index) {
    return reinterpret_cast<Line*>(this + 1)[index];
  }
};

constexpr size_t SharedBytes(int key_dim) {
  return sizeof(Shared) + sizeof(Line) * CeilDiv(key_dim, kLineCols);
}
static_assert(SharedBytes(kMaxKeyDim) <= kPortableSharedBytes && sizeof(Shared) % 128 == 0);

struct Params {
  SparseAttentionArgs args;
  SpanResults results;
};

// A query's spans lie in consecutive slots, after those of the queries before it.
__device__ __forceinline__ int SpansOf(const SparseAttentionArgs& args, int token) {
  return CeilDiv(args.Keys(args.places.positions[token]), kKeySpan);
}
__device__ __forceinline__ bool Splits(const SpanResults& results, int first_slot, int spans) {
  return spans > 1 && first_slot + spans <= results.slots;
}

// One tile of heads, over a range of keys.
struct Work {
  int token;  // -1 when no work is left
  int slot;   // for the span's result; -1 if the query is not split
  int first_head;
  int first_key;
  int end_key;
};

// With a workspace there is an item for every span. If a query is not split after all, its first
// span's item does the whole of it.
__device__ __forceinline__ Work FindWork(const Params& params, int item) {
  const SparseAttentionArgs& args = params.args;
  const int head_tiles = CeilDiv(args.heads(), kHeads);
  const int part = item / head_tiles;
  const int first_head = item % head_tiles * kHeads;
  // Later queries see more keys, so they start first.
  Place place{args.q.rows - 1 - part, 0};
  if (params.results.slots > 0) {
    place = FindItem(part, args.q.rows, [&](int token) { return SpansOf(args, token); });
  }
  if (place.owner < 0) return {-1, -1, 0, 0, 0};

  const int keys = args.Keys(args.places.positions[place.owner]);
  if (!Splits(params.results, part - place.index, CeilDiv(keys, kKeySpan))) {
    return {place.owner, -1, first_head, 0, place.index == 0 ? keys : 0};
  }
  const int first_key = place.index * kKeySpan;
  return {place.owner, part, first_head, first_key, min(first_key + kKeySpan, keys)};
}

// Where this thread's key of a tile is. Null if it has none.
__device__ __forceinline__ const Chunk* LookUp(const SparseAttentionArgs& args, const Work& work,
                                               int first_key) {
  if (Thread() >= kKeyTile || first_key + Thread() >= work.end_key) return nullptr;
  return static_cast<const Chunk*>(args.Key(work.token, first_key + Thread()));
}

__device__ __forceinline__ void StartQuery(const SparseAttentionArgs& args, const Work& work,
                                           Shared& shared) {
  const int head = work.first_head + RowInPass();
  const auto* q = static_cast<const Chunk*>(
      args.q.Address(work.token, min(head, args.heads() - 1) * args.key_dim));
  for (int line = 0; line * kLineCols < args.key_dim; ++line) {
    const int first = line * kLineChunks;
    shared.line(line).q.CopyRow(0, q + first + ChunkInLine(), head < args.heads(),
                                args.key_dim / 8 - first);
  }
}

// The warp gathers a line of `count` keys, and zeros to the end of their last k16 step.
__device__ __forceinline__ void StartKeys(const SparseAttentionArgs& args, Shared& shared, int line,
                                          int count) {
  const int chunk = line * kLineChunks + ChunkInLine();
  if (8 * chunk >= args.key_dim) return;
  const int rows = min(CeilDiv(count, 16) * 16, kKeyTile);
#pragma unroll 4
  for (int row = Lane() / kLineChunks; row < rows; row += kWarpSize / kLineChunks) {
    CopyAsync(shared.line(line).keys.At(row, ChunkInLine()),
              shared.next_keys[min(row, count - 1)] + chunk, row < count);
  }
}

// The scores of the warp's 16 keys. Those beyond `count` are masked later, whatever they are.
__device__ __forceinline__ void ShareScores(const SparseAttentionArgs& args, Shared& shared,
                                            int count) {
  float scores[2][4] = {};
  const auto step = [&](Line& line, int across) {
    uint32_t q[4];
    uint32_t k[4];
    line.q.LoadA(q, 0, across);
    line.keys.LoadB(k, Warp(), across);
    Mma(scores[0], q, k[0], k[1]);
    Mma(scores[1], q, k[2], k[3]);
  };
  if (16 * Warp() < count) {
    const int whole_lines = args.key_dim / kLineCols;
    for (int line = 0; line < whole_lines; ++line) {
#pragma unroll
      for (int across = 0; across < kLineSteps; ++across) step(shared.line(line), across);
    }
#pragma unroll 1
    for (int across = 0; across < args.key_dim % kLineCols / 16; ++across) {
      step(shared.line(whole_lines), across);
    }
  }
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    shared.scores[2 * Warp() + n][Lane()] = {scores[n][0], scores[n][1], scores[n][2],
                                             scores[n][3]};
  }
}

// A warp's channels of the 16 heads. Every warp follows the whole softmax for itself.
class WarpChannels {
 public:
  __device__ __forceinline__ WarpChannels(const Params& params, const Work& work)
      : params_(params), work_(work) {}

  __device__ __forceinline__ bool any() const { return Has(0); }

  __device__ __forceinline__ void TakeScores(const Shared& shared, int count) {
    float scores[kKeyTile / 8][4];
#pragma unroll
    for (int n = 0; n < kKeyTile / 8; ++n) {
      const Quad fragment = shared.scores[n][Lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[n][i] = fragment[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      span_.TakeScores(half, count, params_.args.scale, scores, p_);
    }
  }

  // Of the warp's line number `own`.
  __device__ __forceinline__ void AddValues(Line& line, int own, int count) {
    const int first = own * kLineCols / 8;
#pragma unroll
    for (int step = 0; step < kKeyTile / 16; ++step) {
      if (16 * step >= count) continue;
#pragma unroll
      for (int across = 0; across < kLineSteps; ++across) {
        // Channels beyond the value yield numerators that are never stored.
        uint32_t v[4];
        line.keys.LoadBTransposed(v, step, across);
        Mma(span_.numerators[first + 2 * across], p_[step], v[0], v[1]);
        Mma(span_.numerators[first + 2 * across + 1], p_[step], v[2], v[3]);
      }
    }
  }

  // Merges the span into the totals, and starts a new one.
  __device__ __forceinline__ void MergeSpan() { totals_.Absorb(span_, params_.args.scale); }

  __device__ __forceinline__ void StoreOutput() const {
    const SparseAttentionArgs& args = params_.args;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (Head(half) >= args.heads()) continue;
      const Softmax softmax = totals_.softmax[half].WithSink(args, Head(half));
      auto* out = static_cast<Bf16*>(args.out.Address(work_.token, Head(half) * args.value_dim));
#pragma unroll
      for (int n = 0; n < kFragments; ++n) {
        if (!Has(n)) continue;
        *reinterpret_cast<uint32_t*>(out + Col(n) + FragmentCol()) =
            totals_.Outputs(half, n, softmax);
      }
    }
  }

  // Leaves the span for MergeKernel.
  __device__ __forceinline__ void StoreSpan() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Softmax softmax = span_.softmax[half].OverFourLanes();
      if (Head(half) >= params_.args.heads()) continue;
      const SpanResult result = params_.results.At(work_.slot, Head(half));
      if (Warp() == 0 && FragmentCol() == 0) *result.softmax = softmax;
#pragma unroll
      for (int n = 0; n < kFragments; ++n) {
        if (Has(n)) span_.Store(half, n, result.numerators + Col(n));
      }
    }
  }

 private:
  // The first of the eight channels of fragment n.
  static __device__ __forceinline__ int Col(int n) {
    return (8 * n / kLineCols * kWarps + Warp()) * kLineCols + 8 * n % kLineCols;
  }
  __device__ __forceinline__ bool Has(int n) const { return Col(n) < params_.args.value_dim; }
  __device__ __forceinline__ int Head(int half) const {
    return work_.first_head + FragmentRow(half);
  }

  const Params& params_;
  const Work& work_;
  uint32_t p_[kKeyTile / 16][4] = {};
  SpanFragments<kFragments> span_;
  SpanTotals<kFragments> totals_;
};

// A tile of the widest keys fills most of the shared memory that every GPU has, so there is one
// stage. A warp refills each of its lines as soon as it has multiplied by it.
__device__ __forceinline__ void Attend(const Params& params, const Work& work) {
  const SparseAttentionArgs& args = params.args;
  Shared& shared = *SharedMemory<Shared>();
  const auto start_lines = [&](int first, int count) {
    for (int line = first; line * kLineCols < args.key_dim; line += kWarps) {
      StartKeys(args, shared, line, count);
    }
  };
  StartQuery(args, work, shared);
  const Chunk* next_key = LookUp(args, work, work.first_key);
  if (Thread() < kKeyTile) shared.next_keys[Thread()] = next_key;
  __syncthreads();
  start_lines(Warp(), work.end_key - work.first_key);

  WarpChannels channels(params, work);
  for (int key = work.first_key; key < work.end_key; key += kKeyTile) {
    CommitCopies();
    const int count = work.end_key - key;
    // The loads from the tables hide behind the copies.
    next_key = LookUp(args, work, key + kKeyTile);
    WaitForCopies<0>();
    __syncthreads();
    if (Thread() < kKeyTile) shared.next_keys[Thread()] = next_key;
    ShareScores(args, shared, count);
    __syncthreads();

    start_lines(kValueLines * kWarps + Warp(), count - kKeyTile);
    if (channels.any()) channels.TakeScores(shared, count);
#pragma unroll
    for (int own = 0; own < kValueLines; ++own) {
      const int line = own * kWarps + Warp();
      if (line * kLineCols < args.value_dim) channels.AddValues(shared.line(line), own, count);
      __syncwarp();
      StartKeys(args, shared, line, count - kKeyTile);
    }
    const bool ends_span = (key + kKeyTile) % kKeySpan == 0 || count <= kKeyTile;
    if (ends_span && work.slot < 0 && channels.any()) channels.MergeSpan();
  }
  if (!channels.any()) return;
  if (work.slot < 0) {
    channels.StoreOutput();
  } else {
    channels.StoreSpan();
  }
}

// One work needs no barrier after it: until its first, the next writes only q and `next_keys`,
// which nothing has read since the last.
__global__ void __launch_bounds__(kTileThreads, 2) SparseAttentionKernel(Params params) {
  AwaitEarlierKernels();
  for (int item = static_cast<int>(blockIdx.x);; item += static_cast<int>(gridDim.x)) {
    const Work work = FindWork(params, item);
    if (work.token < 0) return;
    if (work.end_key > 0) Attend(params, work);
  }
}

// Finishes the queries that were split: a block for each query and head.
__global__ void __launch_bounds__(kMaxValueDim) MergeKernel(Params params) {
  AwaitEarlierKernels();
  const SparseAttentionArgs& args = params.args;
  const int token = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y);
  const int spans = SpansOf(args, token);
  if (spans == 1) return;
  int earlier = 0;
  for (int other = Lane(); other < token; other += kWarpSize) earlier += SpansOf(args, other);
  const int first_slot = __reduce_add_sync(kAllLanes, earlier);
  if (!Splits(params.results, first_slot, spans) || Thread() >= args.value_dim) return;

  Softmax total;
  const float numerator =
      params.results.Merge(first_slot, spans, head, Thread(), args.scale, total);
  args.out.Set(token, head * args.value_dim + Thread(),
               total.WithSink(args, head).Output(numerator));
}

}  // namespace

void SparseAttentionBf16(Stream& stream, const SparseAttentionArgs& args) {
  // Spans run in parallel only where the queries alone are fewer than a few waves of blocks. That
  // many also bounds the launch, since `max_length` may be far above every position.
  constexpr int kBlocksPerMultiprocessor = 8;
  const int waves = kBlocksPerMultiprocessor * stream.multiprocessors();
  const int max_spans = CeilDiv(args.Keys(args.places.max_length - 1), kKeySpan);
  int blocks = args.q.rows * CeilDiv(args.heads(), kHeads);
  Params params{args, {}};
  if (max_spans > 1 && blocks < waves) {
    params.results = SpanResults::In(stream.workspace(), args.heads(), args.value_dim);
  }
  const bool splits = params.results.slots > 0;
  if (splits) blocks = std::min(blocks * max_spans, waves);

  stream.Launch(
      "SparseAttentionBf16", SparseAttentionKernel,
      LaunchShape{
          .blocks = blocks, .threads = kTileThreads, .shared_bytes = SharedBytes(args.key_dim)},
      params);
  if (!splits) return;
  stream.Launch("MergeSparseSpans", MergeKernel,
                LaunchShape{.blocks = args.q.rows,
                            .blocks_y = args.heads(),
                            .threads = ThreadsFor(args.value_dim, kWarpSize)},
                params);
}

}  // namespace lockstep::cuda
