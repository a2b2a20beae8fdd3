// Paged and sparse attention in fp32, a warp for each query and head. They serve checks against
// other implementations, and share no tiles.
//
// Order: that of attention_bf16.cu, with a chain of fused multiply-adds wherever that has k16
//   steps. Masked keys are not visited.
// Rounding: that of fp32 alone.
// Free to vary: which lane has which key or channel, and the KV blocks.

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kLaneKeys = kKeyTile / kWarpSize;

struct KeyValue {
  const Quad* key;
  const Quad* value;
};

struct Shared {
  float probabilities[kKeyTile];
  const Quad* values[kKeyTile];
};

struct Query {
  const Quad* q;
  int key_dim;
  int value_dim;
  float scale;
  int keys;
  int first_key = 0;  // Those before it are masked.
};

// A softmax and its numerators, for values up to kDim wide. A lane has every 32nd quad.
template <int kDim>
struct Sums {
  static constexpr int kQuads = kDim / kQuad / kWarpSize;

  Softmax softmax;  // in a span, with the part of the denominator that lane % 4 has in a fragment
  Quad numerators[kQuads] = {};

  static __device__ __forceinline__ int Col(int quad) {
    return (quad * kWarpSize + Lane()) * kQuad;
  }

  // numerator = formula(numerator, the number of its quad, its place in that)
  template <typename Formula>
  __device__ __forceinline__ void Update(Formula formula) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) numerators[quad][i] = formula(numerators[quad][i], quad, i);
    }
  }

  __device__ __forceinline__ void Store(const Matrix& out, int row, int first, int dim) {
    Update([&](float numerator, int, int) { return softmax.Output(numerator); });
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      StoreQuad(out, row, first + Col(quad), first + dim, numerators[quad]);
    }
  }
};

__device__ __forceinline__ AttentionSequence SequenceOf(const AttentionBatch& batch, int token) {
  int low = 0;
  for (int high = batch.num_sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (batch.sequences[middle].first_query <= token) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return batch.sequences[low];
}

template <int kDim, typename Find>
__device__ __forceinline__ void AttendTile(const Query& query, Find find, int first,
                                           Sums<kDim>& span) {
  Shared& shared = *SharedMemory<Shared>();
  const int count = min(kKeyTile, query.keys - first);
  const int masked = max(query.first_key - first, 0);
  float scores[kLaneKeys];
  float max = span.softmax.max;
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) {
    const int j = i * kWarpSize + Lane();
    scores[i] = -kInfinity;
    if (j < masked || j >= count) continue;
    const KeyValue found = find(first + j);
    shared.values[j] = found.value;
    scores[i] = Dot(query.q, found.key, query.key_dim / kQuad);
    max = fmaxf(max, scores[i]);
  }
  max = WarpMax(max);
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) {
    shared.probabilities[i * kWarpSize + Lane()] = Relative(scores[i], max, query.scale);
  }
  __syncwarp();

  const float decay = Relative(span.softmax.max, max, query.scale);
  span.softmax = {max, span.softmax.denominator * decay};
  span.Update([&](float numerator, int, int) { return numerator * decay; });
  for (int j = masked; j < count; ++j) {
    const float probability = shared.probabilities[j];
    if (j % 8 / 2 == Lane() % 4) span.softmax.denominator += probability;
    span.Update([&](float numerator, int quad, int i) {
      const int col = Sums<kDim>::Col(quad);
      if (col >= query.value_dim) return numerator;
      return fmaf(probability, shared.values[j][col / kQuad][i], numerator);
    });
  }
  __syncwarp();
}

// find(i) is the KeyValue of the query's key number i.
template <int kDim, typename Find>
__device__ __forceinline__ Sums<kDim> Attend(const Query& query, Find find) {
  Sums<kDim> total;
  for (int first = query.first_key & -kKeySpan; first < query.keys; first += kKeySpan) {
    Sums<kDim> span;
    for (int tile = max(first, query.first_key & -kKeyTile);
         tile < min(query.keys, first + kKeySpan); tile += kKeyTile) {
      AttendTile(query, find, tile, span);
    }
    const SpanWeights weights = total.softmax.Absorb(span.softmax.OverFourLanes(), query.scale);
    total.Update([&](float numerator, int quad, int i) {
      return weights.Merge(numerator, span.numerators[quad][i]);
    });
  }
  return total;
}

template <int kDim>
__global__ void __launch_bounds__(kWarpSize) AttentionF32Kernel(AttentionArgs args) {
  AwaitEarlierKernels();
  const int token = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y);
  const int dim = args.head_dim;
  const AttentionSequence sequence = SequenceOf(args.batch, token);
  const int keys = sequence.num_keys - sequence.num_queries + (token - sequence.first_query) + 1;
  const Query query{static_cast<const Quad*>(args.q.Address(token, head * dim)),
                    dim,
                    dim,
                    args.scale,
                    keys,
                    args.FirstKey(keys - 1)};
  const int32_t* block_table = args.batch.block_table + sequence.first_block;
  const int kv_col = head / (args.q.cols / args.k.cols) * dim;

  Sums<kDim> total = Attend<kDim>(query, [&](int key) {
    const int row = block_table[key / args.batch.block_size] + key % args.batch.block_size;
    return KeyValue{static_cast<const Quad*>(args.k.Address(row, kv_col)),
                    static_cast<const Quad*>(args.v.Address(row, kv_col))};
  });
  total.softmax = total.softmax.WithSink(args, head);
  total.Store(args.out, token, head * dim, dim);
  if (Lane() == 0) total.softmax.StoreLogSumExp(args, static_cast<int>(gridDim.y), token, head);
}

// Asking for only eight blocks an SM leaves registers for the numerators.
__global__ void __launch_bounds__(kWarpSize, 8) SparseAttentionF32Kernel(SparseAttentionArgs args) {
  AwaitEarlierKernels();
  const int token = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y);
  const Query query{static_cast<const Quad*>(args.q.Address(token, head * args.key_dim)),
                    args.key_dim, args.value_dim, args.scale,
                    args.Keys(args.places.positions[token])};

  Sums<kMaxValueDim> total = Attend<kMaxValueDim>(query, [&](int key) {
    const auto* row = static_cast<const Quad*>(args.Key(token, key));
    return KeyValue{row, row};
  });
  total.softmax = total.softmax.WithSink(args, head);
  total.Store(args.out, token, head * args.value_dim, args.value_dim);
}

LaunchShape GridOver(int tokens, int heads) {
  return {
      .blocks = tokens, .blocks_y = heads, .threads = kWarpSize, .shared_bytes = sizeof(Shared)};
}

}  // namespace

void AttentionF32(Stream& stream, const AttentionArgs& args) {
  const bool wide = args.head_dim > kUsualHeadDim;
  stream.Launch(wide ? "AttentionF32/wide" : "AttentionF32",
                wide ? AttentionF32Kernel<kMaxHeadDim> : AttentionF32Kernel<kUsualHeadDim>,
                GridOver(args.q.rows, args.q.cols / args.head_dim), args);
}

void SparseAttentionF32(Stream& stream, const SparseAttentionArgs& args) {
  stream.Launch("SparseAttentionF32", SparseAttentionF32Kernel, GridOver(args.q.rows, args.heads()),
                args);
}

}  // namespace lockstep::cuda
