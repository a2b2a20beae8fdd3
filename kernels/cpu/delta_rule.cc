// The gated delta rule. Each column of a state goes its own way, so columns lie across the lanes,
// and a strip of them stays in the L1 cache through a tile of tokens. The strips of a key head
// share the tile's normalised q and k. A state in memory is read once, and written once a store.
//
// Order: every sum is a warp sum of fused multiply-adds. Down a column, each of the warp's lanes is
// an accumulator of its own.
// Rounding: fp32 throughout, but for beta and the output.
// May vary: the vector width, the strips and tiles, and which thread takes a strip.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row.h"

LS_BEGIN_TARGET
namespace {

constexpr int kStripVectors = 2;
constexpr int kStripCols = kStripVectors * kLanes;
constexpr int kTileTokens = 16;
// A strip's part of a token is too short for the hardware to foresee the next one.
constexpr int kTokensAhead = 2;
// So many lanes of a warp sum are in registers at once: those that its first two steps add up.
constexpr int kLanesAtOnce = 4;
constexpr int kLaneStep = kSumLanes / kLanesAtOnce;

static_assert(kTileTokens % kLanes == 0);

using StripRow = std::array<Vec, kStripVectors>;

// The warp sum of weights[row] * row_of(row) down each column. It asks for every row once.
// Unless they are ragged, the rows are a multiple of kSumLanes.
template <bool kRagged, typename RowOf>
LS_INLINE StripRow SumRows(int rows, const float* weights, const RowOf& row_of) {
  StripRow total;
  total.fill(Splat(0));
  for (int chunk = 0; chunk < rows; chunk += kSumChunk) {
    const int end = std::min(rows, chunk + kSumChunk);
    StripRow partial[kLaneStep];
    for (int lane = 0; lane < kLaneStep; ++lane) {
      StripRow sums[kLanesAtOnce];
      for (StripRow& sum : sums) sum.fill(Splat(0));
      for (int64_t first = chunk; first < end; first += kSumLanes) {
#pragma GCC unroll 4
        for (int i = 0; i < kLanesAtOnce; ++i) {
          const int64_t row = first + lane + i * kLaneStep;
          if (kRagged && row >= end) continue;
          const StripRow terms = row_of(row);
          const Vec weight = Splat(weights[row]);
          for (int v = 0; v < kStripVectors; ++v) sums[i][v] = MulAdd(terms[v], weight, sums[i][v]);
        }
      }
      for (int v = 0; v < kStripVectors; ++v) {
        partial[lane][v] = (sums[0][v] + sums[2][v]) + (sums[1][v] + sums[3][v]);
      }
    }
    for (int v = 0; v < kStripVectors; ++v) {
      const auto pair = [&](int lane) __attribute__((always_inline)) {
        return partial[lane][v] + partial[lane + kLaneStep / 2][v];
      };
      total[v] = total[v] + ((pair(0) + pair(2)) + (pair(1) + pair(3)));
    }
  }
  return total;
}

struct Token {
  const float* q;  // normalised, as is k
  const float* k;
  float decay;
  float beta;
};

// Takes a strip through one token and returns its output. Decaying an element twice costs less than
// storing it twice. Meanwhile as much memory as the strip has is requested from `upcoming` on.
template <bool kRagged>
StripRow Step(const Token& token, const StripRow& values, float* strip, int rows,
              const float* upcoming) {
  const float* const k = token.k;
  const Vec decay = Splat(token.decay);
  StripRow error = SumRows<kRagged>(rows, k, [=](int64_t row) {
    Prefetch(upcoming + row * kStripCols, sizeof(StripRow));
    StripRow decayed;
    for (int v = 0; v < kStripVectors; ++v) {
      decayed[v] = Load(strip + row * kStripCols + v * kLanes) * decay;
    }
    return decayed;
  });
  for (int v = 0; v < kStripVectors; ++v) error[v] = (values[v] - error[v]) * Splat(token.beta);
  return SumRows<kRagged>(rows, token.q, [=](int64_t row) {
    const Vec key = Splat(k[row]);
    StripRow updated;
    for (int v = 0; v < kStripVectors; ++v) {
      float* const elements = strip + row * kStripCols + v * kLanes;
      updated[v] = MulAdd(key, error[v], Load(elements) * decay);
      Store(updated[v], elements);
    }
    return updated;
  });
}

// How the columns that share a key head are cut into strips. No strip lies across two value heads.
struct Shape {
  explicit Shape(const DeltaRuleArgs& args)
      : key_dim(args.key_dim),
        value_dim(args.value_dim()),
        group(args.value_heads() / args.key_heads()),
        head_strips(CeilDiv(value_dim, kStripCols)) {}

  int strips() const { return group * head_strips; }
  int strip_size() const { return key_dim * kStripCols; }

  int key_dim;
  int value_dim;
  int group;        // value heads for each key head
  int head_strips;  // of a value head
};

struct Workspace {
  Workspace(Arena& arena, const Shape& shape)
      : strips(arena.Take<float>(shape.strips() * shape.strip_size())),
        q(arena.Take<float>(kTileTokens * shape.key_dim)),
        k(arena.Take<float>(kTileTokens * shape.key_dim)) {}

  float* strips;
  float* q;  // of a tile, normalised, as is k
  float* k;
};

// One value head's, for a tile of tokens.
struct Gates {
  float decay[kTileTokens];
  float beta[kTileTokens];
};

// Takes some strips of one key head through one sequence.
class Recurrence {
 public:
  Recurrence(const DeltaRuleArgs& args, const RecurrentSequence& sequence, int key_head,
             const Workspace& workspace)
      : args_(args),
        shape_(args),
        sequence_(sequence),
        key_head_(key_head),
        workspace_(workspace) {}

  void Run(int first_strip, int end_strip) const {
    for (int done = 0; done < sequence_.tokens; done += kTileTokens) {
      const int first = sequence_.first_token + done;
      const int tokens = std::min(kTileTokens, sequence_.tokens - done);
      NormalizeTile(first, tokens);
      Gates gates{};
      for (int index = first_strip; index < end_strip; ++index) {
        // One tile needs no strip again, so they all take the same place in the cache.
        const Strip strip = StripAt(index, sequence_.tokens > kTileTokens ? index : 0);
        if (index == first_strip || strip.first_col == 0) {
          gates = GatesOf(strip.head, first, tokens);
        }
        if (done == 0) Start(strip);
        RunTile(strip, gates, first, tokens);
      }
    }
  }

 private:
  struct Strip {
    int head;
    int first_col;  // within the head
    int cols;
    float* data;  // [key_dim, kStripCols]
  };

  Strip StripAt(int index, int place) const {
    const int first_col = index % shape_.head_strips * kStripCols;
    return {.head = key_head_ * shape_.group + index / shape_.head_strips,
            .first_col = first_col,
            .cols = std::min(kStripCols, shape_.value_dim - first_col),
            .data = workspace_.strips + place * shape_.strip_size()};
  }

  float* StateOf(const Strip& strip, int row) const {
    return static_cast<float*>(args_.states.Address(
        row, strip.head * shape_.key_dim * shape_.value_dim + strip.first_col));
  }

  // The strips of one head bring the next head's state into the cache, each a consecutive part.
  const float* Upcoming(const Strip& strip) const {
    const int first = ((strip.head + 1) * shape_.value_dim + strip.first_col) * shape_.key_dim;
    if (first + shape_.strip_size() > args_.states.cols) return strip.data;
    return static_cast<const float*>(args_.states.Address(sequence_.start, first));
  }

  void NormalizeTile(int first, int tokens) const {
    const int dim = shape_.key_dim;
    const Vec root = Splat(sqrtf(static_cast<float>(dim)));
    const auto inverse_norm = [=](Row x) {
      return Splat(1.0f / sqrtf(WarpDot(x, x, dim) + kL2NormEpsilon));
    };
    for (int t = 0; t < tokens; ++t) {
      const Row q(args_.q, first + t, key_head_ * dim);
      const Row k(args_.k, first + t, key_head_ * dim);
      const Vec q_inverse = inverse_norm(q);
      const Vec k_inverse = inverse_norm(k);
      ForEachVector(dim, [&](int i, int n) {
        Row(workspace_.q + t * dim).Set(i, n, q.Get(i, n) * q_inverse / root);
        Row(workspace_.k + t * dim).Set(i, n, k.Get(i, n) * k_inverse);
      });
    }
  }

  // DeltaDecay, with the tokens across the lanes.
  Gates GatesOf(int head, int first, int tokens) const {
    Gates gates{};
    for (int t = 0; t < tokens; ++t) {
      gates.decay[t] = args_.a.Get(first + t, head) + args_.dt_bias[head];
      gates.beta[t] = args_.b.Get(first + t, head);
    }
    const Vec rate = Neg(Exp(Splat(args_.a_log[head])));
    for (int t = 0; t < tokens; t += kLanes) {
      Store(Exp(rate * Softplus(Load(gates.decay + t))), gates.decay + t);
      Store(RoundTo(args_.b.dtype, Sigmoid(Load(gates.beta + t))), gates.beta + t);
    }
    return gates;
  }

  static void CopyStrip(const float* from, int from_stride, float* to, int to_stride, int rows,
                        int cols) {
    for (int row = 0; row < rows; ++row, from += from_stride, to += to_stride) {
      if (cols < kStripCols) {
        std::copy_n(from, cols, to);
        continue;
      }
      for (int i = 0; i < kStripCols; i += kLanes) Store(Load(from + i), to + i);
    }
  }

  void Start(const Strip& strip) const {
    if (sequence_.start == kNoRow || strip.cols < kStripCols) {
      std::fill_n(strip.data, shape_.strip_size(), 0.0f);
    }
    if (sequence_.start == kNoRow) return;
    CopyStrip(StateOf(strip, sequence_.start), shape_.value_dim, strip.data, kStripCols,
              shape_.key_dim, strip.cols);
  }

  void RunTile(const Strip& strip, const Gates& gates, int first, int tokens) const {
    const int dim = shape_.key_dim;
    const int col = strip.head * shape_.value_dim + strip.first_col;
    const int32_t* stores = args_.batch.stores;
    const auto step = dim % kSumLanes != 0 ? Step<true> : Step<false>;
    const auto lanes = [&](int v) { return std::clamp(strip.cols - v * kLanes, 0, kLanes); };
    for (int t = 0; t < tokens; ++t) {
      const int token = first + t;
      const int ahead = std::min(token + kTokensAhead, args_.v.rows - 1);
      __builtin_prefetch(args_.v.Address(ahead, col));
      __builtin_prefetch(args_.out.Address(ahead, col));
      StripRow values;
      for (int v = 0; v < kStripVectors; ++v) {
        values[v] = Row(args_.v, token, col).Get(v * kLanes, lanes(v));
      }
      const bool starts = token == sequence_.first_token && sequence_.start != kNoRow;
      const StripRow out = step({.q = workspace_.q + t * dim,
                                 .k = workspace_.k + t * dim,
                                 .decay = gates.decay[t],
                                 .beta = gates.beta[t]},
                                values, strip.data, dim, starts ? Upcoming(strip) : strip.data);
      for (int v = 0; v < kStripVectors; ++v) {
        Row(args_.out, token, col).Set(v * kLanes, lanes(v), out[v]);
      }
      if (stores == nullptr || stores[token] == kNoRow) continue;
      CopyStrip(strip.data, kStripCols, StateOf(strip, stores[token]), shape_.value_dim, dim,
                strip.cols);
    }
  }

  const DeltaRuleArgs& args_;
  const Shape shape_;
  const RecurrentSequence& sequence_;
  const int key_head_;
  const Workspace& workspace_;
};

}  // namespace

void DeltaRule(Context& context, const DeltaRuleArgs& args) {
  const RecurrentBatch& batch = args.batch;
  if (batch.num_sequences == 0) return;
  const Shape shape(args);
  const int strips = shape.strips();
  const int key_heads = args.key_heads();
  const auto layout = [&](Arena& arena) { return Workspace(arena, shape); };
  context.per_thread.Reserve(layout);

  Loop loop = LoopOver(batch.num_sequences * key_heads * strips,
                       int64_t{args.out.rows / batch.num_sequences} * shape.key_dim * 8);
  // A task is a whole key head, if one sequence has enough of them to share out.
  if (key_heads >= 2 * context.pool.threads()) loop.min_chunk = RoundUp(loop.min_chunk, strips);
  // A long prefill among short ones must not fall to one thread.
  if (batch.max_tokens > 1) loop.max_chunk = loop.min_chunk;
  for (int wave = 0; wave < batch.waves; ++wave) {
    context.pool.Run(loop, [&](int begin, int end, int thread) {
      const Workspace workspace = context.per_thread.Get(layout, thread);
      while (begin < end) {
        const int strip = begin % strips;
        const int count = std::min(end - begin, strips - strip);
        const RecurrentSequence& sequence = batch.sequences[begin / strips / key_heads];
        if (sequence.wave == wave) {
          Recurrence(args, sequence, begin / strips % key_heads, workspace)
              .Run(strip, strip + count);
        }
        begin += count;
      }
    });
  }
}

LS_END_TARGET
