// Attention, one query and head at a time.
//
// Keys are visited upward in tiles of kKeyTile, with an online softmax that restarts every kKeySpan
// keys. The spans are merged left to right, so they may be computed in parallel. Probabilities are
// rounded to the activation type before they multiply V, and enter the denominator unrounded.
//
// A sliding window masks the keys before it, and leaves the tiles and the spans where they are.
//
// A kernel may also visit masked keys, if it gives them probability 0 and leaves the maximum alone.
// That can change only the sign of a zero, which the last step erases.
//
// Sparse attention is the same over each query's own list of keys, with tiles and spans counted
// from the start of the list.

#include "kernels/reference/reference.h"
#include "kernels/reference/sums.h"

namespace lockstep {
namespace {

struct Softmax {
  float max = -kInfinity;  // of the unscaled scores
  float denominator = 0;
  std::vector<float> numerator;  // [head_dim]
};

// One query head, with the keys and values that it sees.
struct Query {
  Arithmetic arithmetic;
  float scale;
  const void* q;
  DType dtype;
  int key_dim;
  int value_dim;
  std::span<const void* const> keys;
  std::span<const void* const> values;
  int first_key = 0;  // Those before it are masked.

  // The maximum is subtracted before scaling, so that equal scores give exactly 1.
  float Relative(float score, float max) const { return Exp((score - max) * scale); }
  float Value(int key, int d) const {
    return dtype == DType::kBf16 ? ToFloat(static_cast<const Bf16*>(values[key])[d])
                                 : static_cast<const float*>(values[key])[d];
  }
};

Softmax AttendSpan(const Query& query, int first, int end) {
  const DType dtype = query.dtype;
  const int dim = query.value_dim;
  Softmax state{.numerator = std::vector<float>(dim)};
  // In an mma fragment, four lanes share a row of scores: each holds two of every eight keys.
  std::array<float, 4> lanes{};

  for (int tile = std::max(first, query.first_key / kKeyTile * kKeyTile); tile < end;
       tile += kKeyTile) {
    const int masked = std::max(query.first_key - tile, 0);
    const int count = std::min(kKeyTile, end - tile);
    std::array<float, kKeyTile> scores{};
    float max = state.max;
    for (int j = masked; j < count; ++j) {
      const void* key = query.keys[tile + j];
      scores[j] = reference::Dot(query.arithmetic, dtype, query.q, key, query.key_dim, 0.0f);
      max = fmaxf(max, scores[j]);
    }
    const float decay = query.Relative(state.max, max);
    state.max = max;

    std::array<float, kKeyTile> p_storage{}, v_storage{};
    const Matrix p = Matrix::Dense(p_storage.data(), dtype, 1, count);
    const Matrix v = Matrix::Dense(v_storage.data(), dtype, 1, count);
    for (float& lane : lanes) lane *= decay;
    for (int j = masked; j < count; ++j) {
      const float probability = query.Relative(scores[j], max);
      lanes[j % 8 / 2] += probability;
      p.Set(0, j, probability);
    }
    for (int d = 0; d < dim; ++d) {
      for (int j = masked; j < count; ++j) v.Set(0, j, query.Value(tile + j, d));
      float& sum = state.numerator[d];
      sum = reference::Dot(query.arithmetic, dtype, p.data, v.data, count, sum * decay);
    }
  }
  state.denominator = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
  return state;
}

Softmax Attend(const Query& query) {
  const int keys = static_cast<int>(query.keys.size());
  Softmax total{.numerator = std::vector<float>(query.value_dim)};
  for (int first = query.first_key / kKeySpan * kKeySpan; first < keys; first += kKeySpan) {
    const Softmax span = AttendSpan(query, first, std::min(keys, first + kKeySpan));
    const float max = fmaxf(total.max, span.max);
    const float left = query.Relative(total.max, max);
    const float right = query.Relative(span.max, max);
    total.max = max;
    total.denominator = fmaf(total.denominator, left, span.denominator * right);
    for (int d = 0; d < query.value_dim; ++d) {
      total.numerator[d] = fmaf(total.numerator[d], left, span.numerator[d] * right);
    }
  }
  return total;
}

void AddSink(const float* sinks, int head, float scale, Softmax& result) {
  if (sinks != nullptr) result.denominator += Exp(fmaf(-result.max, scale, sinks[head]));
}

// `out` is one row.
void Store(const Softmax& result, const Matrix& out) {
  const float inverse = 1.0f / result.denominator;
  for (int d = 0; d < out.cols; ++d) out.Set(0, d, fmaf(result.numerator[d], inverse, 0.0f));
}

}  // namespace

void ReferenceOps::Attention(const AttentionArgs& args) {
  const AttentionBatch& batch = args.batch;
  const int dim = args.head_dim;
  const int heads = args.q.cols / dim;
  const int heads_per_kv = args.q.cols / args.k.cols;

  for (const AttentionSequence& sequence : std::span(batch.sequences, batch.num_sequences)) {
    for (int head = 0; head < heads; ++head) {
      const int unseen = args.FirstKey(sequence.num_keys - sequence.num_queries);
      std::vector<const void*> keys(unseen), values(unseen);
      for (int p = unseen; p < sequence.num_keys; ++p) {
        const int block_row = batch.block_table[sequence.first_block + p / batch.block_size];
        keys.push_back(args.k.Address(block_row + p % batch.block_size, head / heads_per_kv * dim));
        values.push_back(
            args.v.Address(block_row + p % batch.block_size, head / heads_per_kv * dim));
      }
      for (int i = 0; i < sequence.num_queries; ++i) {
        const int row = sequence.first_query + i;
        const int visible = sequence.num_keys - sequence.num_queries + i + 1;
        Softmax result =
            Attend({arithmetic_, args.scale, args.q.Address(row, head * dim), args.q.dtype, dim,
                    dim, std::span(keys).first(visible), values, args.FirstKey(visible - 1)});
        AddSink(args.sinks, head, args.scale, result);
        Store(result, args.out.Rows(row, 1).Cols(head * dim, dim));
        if (args.log_sum_exp != nullptr) {
          args.log_sum_exp[int64_t{row} * heads + head] =
              fmaf(result.max, args.scale, Log(result.denominator));
        }
      }
    }
  }
}

void ReferenceOps::SparseAttention(const SparseAttentionArgs& args) {
  for (int row = 0; row < args.q.rows; ++row) {
    std::vector<const void*> keys(args.Keys(args.places.positions[row]));
    for (int i = 0; i < std::ssize(keys); ++i) keys[i] = args.Key(row, i);
    for (int head = 0; head < args.heads(); ++head) {
      Softmax result = Attend({arithmetic_, args.scale, args.q.Address(row, head * args.key_dim),
                               args.q.dtype, args.key_dim, args.value_dim, keys, keys});
      AddSink(args.sinks, head, args.scale, result);
      Store(result, args.out.Rows(row, 1).Cols(head * args.value_dim, args.value_dim));
    }
  }
}

}  // namespace lockstep
