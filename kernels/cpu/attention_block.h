// Attention for one block of rows, on one thread. A "row" is one query head at one position.
//
// The rows of a KV head share each tile of K and V, which is packed into panels: keys lie across
// the lanes for the scores, and channels for the output.
//
// Order: a score is one chain along the head, and an output one chain along a span's keys, rescaled
// at each tile. Four partial denominators take two of every eight keys each. Spans are merged left
// to right. A row also visits the masked keys of its first and last tiles, with probability 0.
// Rounding: probabilities are rounded to the type of V before they multiply it, as is the output.
// May vary: the vector width, and which rows share a block.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/cpu/context.h"
#include "kernels/cpu/key_tile.h"
#include "kernels/cpu/panel.h"
#include "kernels/cpu/row.h"

LS_BEGIN_TARGET

static_assert(kKeyTile % kPanel == 0);

struct AttentionShape {
  Arithmetic arithmetic;
  DType dtype;
  int key_dim;
  int value_dim;
  float scale;
  int max_rows;       // of a block, over all its KV heads
  bool values_apart;  // from the keys

  int key_bytes() const { return key_dim * SizeOf(dtype); }
  int padded_values() const { return RoundUp(value_dim, kPanel); }
  // Rows a power of two apart would compete for the same cache sets.
  int query_stride() const { return RoundUp(key_dim, kPanel) + kCacheLine / sizeof(float); }
};

// A sink joins the denominator last.
inline float WithSink(const float* sinks, int head, float scale, float max, float sum) {
  return sinks != nullptr ? sum + lockstep::Exp(fmaf(-max, scale, sinks[head])) : sum;
}

// The softmax of some rows over some keys.
struct Softmax {
  Softmax(Arena& arena, const AttentionShape& shape, size_t rows)
      : max(arena.Take<float>(rows)),
        denominator(arena.Take<float>(rows)),
        numerators(arena.Take<float>(rows * shape.padded_values())),
        width(shape.padded_values()) {}

  float* Numerator(int64_t row) const { return numerators + row * width; }
  Softmax From(int row) const {
    Softmax rest = *this;
    rest.max += row;
    rest.denominator += row;
    rest.numerators = Numerator(row);
    return rest;
  }
  void Reset(int rows) const {
    std::fill_n(max, rows, -kInfinity);
    std::fill_n(denominator, rows, 0.0f);
    std::fill_n(numerators, rows * width, 0.0f);
  }

  float* max;  // of the unscaled scores
  float* denominator;
  float* numerators;
  int width;
};

struct AttentionWorkspace {
  AttentionWorkspace(Arena& arena, const AttentionShape& shape)
      : q(arena.Take<float>(shape.max_rows * shape.query_stride())),
        lanes(arena.Take<float>(shape.max_rows * 4)),
        scores(arena.Take<float>(shape.max_rows * kKeyTile)),
        panels(arena.Take<char>(sizeof(float) * kKeyTile * RoundUp(shape.key_dim, kPanel))),
        span(arena, shape, shape.max_rows),
        total(arena, shape, shape.max_rows) {}

  float* q;
  float* lanes;   // the partial denominators
  float* scores;  // of one KV head and tile, and then the probabilities
  char* panels;   // of its keys, and then of its values
  Softmax span;
  Softmax total;
};

// How many spans hold a key that the block sees.
template <typename Block>
int SpansOf(const Block& block) {
  return CeilDiv(block.EndKey(block.rows - 1), kKeySpan) - block.FirstKey(0) / kKeySpan;
}

// A Block is the same rows of some consecutive KV heads, and knows where their data lie. The arrays
// here hold all the rows of one KV head, then those of the next. It has these members:
//   heads, rows                   how many KV heads, and how many rows each has
//   Query(head, row), Output(head, row)
//   FirstKey(row), EndKey(row)    the keys that it sees; neither falls from one row to the next
//   FirstRowThatSees(key)         or a later key
//   RowsThatSeeBelow(key)         how many rows see an earlier key
//   Find(tile)                    gives the tile its addresses, those of the first KV head
//   Finish(head, row, max, sum)   returns the denominator of a row whose probabilities have that
//   sum
template <typename Block>
class BlockAttention {
 public:
  BlockAttention(const AttentionShape& shape, const Block& block,
                 const AttentionWorkspace& workspace)
      : shape_(shape), block_(block), workspace_(workspace) {}

  int spans() const { return SpansOf(block_); }

  void LoadQueries() const {
    for (int head = 0; head < block_.heads; ++head) {
      for (int row = 0; row < block_.rows; ++row) {
        Convert(block_.Query(head, row),
                Row(workspace_.q + Index(head, row) * shape_.query_stride()), shape_.key_dim);
      }
    }
  }

  // Fills `state` for the rows that see a key of the span. Spans count from the block's first.
  void AttendSpan(int span, const Softmax& state) const {
    const int rows = block_.heads * block_.rows;
    state.Reset(rows);
    std::fill_n(workspace_.lanes, 4 * rows, 0.0f);

    const int begin = std::max(SpanStart(span), block_.FirstKey(0));
    const int end = std::min(SpanStart(span + 1), block_.EndKey(block_.rows - 1));
    const int row_bytes = block_.heads * shape_.key_bytes();
    // AttendTile steps once for each panel that it packs, and once for each that it multiplies by.
    const int steps = block_.heads * (3 * kKeyTile + shape_.padded_values()) / kPanel;
    const auto find = [&](KeyTile& tile) { block_.Find(tile); };
    KeyTile tiles[2];
    tiles[0].Locate(begin, end, find);
    TilePrefetcher(tiles[0], shape_.values_apart, row_bytes, 1).Step();
    for (int i = 0; tiles[i].count > 0; i ^= 1) {
      tiles[i ^ 1].Locate(tiles[i].first + kKeyTile, end, find);
      TilePrefetcher next(tiles[i ^ 1], shape_.values_apart, row_bytes, steps);
      for (int head = 0; head < block_.heads; ++head) AttendTile(head, tiles[i], state, next);
    }
    for (int i = 0; i < rows; ++i) {
      const float* lanes = workspace_.lanes + 4 * i;
      state.denominator[i] = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
    }
  }

  // Spans come in ascending order, from 0.
  void MergeSpan(int span, const Softmax& state) const {
    const Softmax& total = workspace_.total;
    if (span == 0) total.Reset(block_.heads * block_.rows);
    const int end_row = block_.RowsThatSeeBelow(SpanStart(span + 1));
    for (int head = 0; head < block_.heads; ++head) {
      for (int row = block_.FirstRowThatSees(SpanStart(span)); row < end_row; ++row) {
        const int i = Index(head, row);
        const float max = std::max(total.max[i], state.max[i]);
        const float left = Relative(total.max[i], max);
        const float right = Relative(state.max[i], max);
        total.max[i] = max;
        total.denominator[i] = fmaf(total.denominator[i], left, state.denominator[i] * right);
        float* sums = total.Numerator(i);
        const float* terms = state.Numerator(i);
        for (int d = 0; d < total.width; d += kLanes) {
          Store(MulAdd(Load(sums + d), Splat(left), Load(terms + d) * Splat(right)), sums + d);
        }
      }
    }
  }

  void StoreOutput() const {
    const Softmax& total = workspace_.total;
    for (int head = 0; head < block_.heads; ++head) {
      for (int row = 0; row < block_.rows; ++row) {
        const int i = Index(head, row);
        const Vec inverse =
            Splat(1.0f / block_.Finish(head, row, total.max[i], total.denominator[i]));
        const float* sums = total.Numerator(i);
        const Row out = block_.Output(head, row);
        ForEachVector(shape_.value_dim, [&](int d, int n) {
          out.Set(d, n, MulAdd(Load(sums + d), inverse, Splat(0)));
        });
      }
    }
  }

 private:
  int SpanStart(int span) const { return (block_.FirstKey(0) / kKeySpan + span) * kKeySpan; }
  int Index(int head, int row) const { return head * block_.rows + row; }
  float Relative(float score, float max) const {
    return lockstep::Exp((score - max) * shape_.scale);
  }

  static void MultiplyInSteps(PanelGemm gemm, TilePrefetcher& next) {
    // Two rows have too few chains to hide the latency of a multiply-add.
    const int at_once = gemm.rows <= 2 ? 2 : 1;
    for (int left = gemm.num_panels; left > 0; left -= at_once) {
      gemm.num_panels = std::min(at_once, left);
      for (int i = 0; i < gemm.num_panels; ++i) next.Step();
      Multiply(gemm);
      gemm.panels += gemm.num_panels * gemm.panel_bytes;
      gemm.sums += gemm.num_panels * kPanel;
    }
  }

  void AttendTile(int head, const KeyTile& tile, const Softmax& state, TilePrefetcher& next) const {
    const DType dtype = shape_.dtype;
    const int first_row = block_.FirstRowThatSees(tile.first);
    const int rows = block_.RowsThatSeeBelow(tile.first + kKeyTile) - first_row;
    const int first = Index(head, first_row);
    const int offset = head * shape_.key_bytes();

    const int key_panel_bytes = shape_.key_dim * LineBytes(dtype);
    for (int j = 0; j < tile.count; j += kPanel) {
      next.Step();
      PackPanel(dtype, {tile.keys + j, offset, shape_.key_dim},
                workspace_.panels + j / kPanel * key_panel_bytes);
    }
    MultiplyInSteps({.arithmetic = shape_.arithmetic,
                     .x = workspace_.q + first * shape_.query_stride(),
                     .x_stride = shape_.query_stride(),
                     .rows = rows,
                     .depth = shape_.key_dim,
                     .dtype = dtype,
                     .panels = workspace_.panels,
                     .panel_bytes = key_panel_bytes,
                     .num_panels = CeilDiv(tile.count, kPanel),
                     .sums = workspace_.scores,
                     .sums_stride = kKeyTile},
                    next);

    MaskScores(tile, first_row, rows);
    float* const lanes = workspace_.lanes + 4 * first;
    RaiseMaxima(rows, state.From(first), lanes);
    Exponentiate(rows, state.max + first);
    AddAndRound(rows, lanes);

    const int value_panel_bytes = kKeyTile * LineBytes(dtype);
    for (int j = 0; j < tile.count; j += kPanel) {
      next.Step();
      PackLines(dtype, {tile.values + j, offset, shape_.value_dim},
                std::min(kPanel, tile.count - j), workspace_.panels + j * LineBytes(dtype),
                value_panel_bytes);
    }
    MultiplyInSteps({.arithmetic = shape_.arithmetic,
                     .x = workspace_.scores,
                     .x_stride = kKeyTile,
                     .rows = rows,
                     .depth = tile.count,
                     .dtype = dtype,
                     .panels = workspace_.panels,
                     .panel_bytes = value_panel_bytes,
                     .num_panels = state.width / kPanel,
                     .sums = state.Numerator(first),
                     .sums_stride = state.width,
                     .resume = true},
                    next);
  }

  void MaskScores(const KeyTile& tile, int first_row, int rows) const {
    for (int row = 0; row < rows; ++row) {
      const int visible = block_.EndKey(first_row + row) - tile.first;
      if (visible >= kKeyTile) break;
      std::fill_n(workspace_.scores + row * kKeyTile + visible, kKeyTile - visible, -kInfinity);
    }
    for (int row = rows - 1; row >= 0; --row) {
      const int passed = block_.FirstKey(first_row + row) - tile.first;
      if (passed <= 0) break;
      std::fill_n(workspace_.scores + row * kKeyTile, passed, -kInfinity);
    }
  }

  // The softmax takes three passes over the rows, so that their long chains overlap.

  // An unchanged maximum rescales by exactly 1. A NaN score, or a maximum that is not finite, makes
  // the whole row NaN through its probabilities, whatever happens here.
  void RaiseMaxima(int rows, const Softmax& state, float* lanes) const {
    for (int row = 0; row < rows; ++row) {
      const float* scores = workspace_.scores + row * kKeyTile;
      Vec greatest = Load(scores);
      for (int j = kLanes; j < kKeyTile; j += kLanes) greatest = Max(greatest, Load(scores + j));
      if (LaneBits(Lt(Splat(state.max[row]), greatest)) == 0) continue;

      const float max = GreatestLane(greatest);
      const float decay = Relative(state.max[row], max);
      state.max[row] = max;
      for (int lane = 0; lane < 4; ++lane) lanes[4 * row + lane] *= decay;
      float* const sums = state.Numerator(row);
      for (int d = 0; d < state.width; d += kLanes) Store(Load(sums + d) * Splat(decay), sums + d);
    }
  }

  void Exponentiate(int rows, const float* maxima) const {
    const Vec scale = Splat(shape_.scale);
    float* scores = workspace_.scores;
    for (int row = 0; row < rows; ++row, scores += kKeyTile) {
      const Vec max = Splat(maxima[row]);
      for (int j = 0; j < kKeyTile; j += kLanes) {
        Store(Exp((Load(scores + j) - max) * scale), scores + j);
      }
    }
  }

  void AddAndRound(int rows, float* lanes) const {
    const DType dtype = shape_.dtype;
    float* p = workspace_.scores;
    for (int row = 0; row < rows; ++row, p += kKeyTile, lanes += 4) {
      float sums[4] = {lanes[0], lanes[1], lanes[2], lanes[3]};
      for (int j = 0; j < kKeyTile; j += 8) {
        for (int lane = 0; lane < 4; ++lane) {
          sums[lane] = (sums[lane] + p[j + 2 * lane]) + p[j + 2 * lane + 1];
        }
      }
      std::copy_n(sums, 4, lanes);
      for (int j = 0; j < kKeyTile; j += kLanes) Store(RoundTo(dtype, Load(p + j)), p + j);
    }
  }

  const AttentionShape shape_;
  const Block& block_;
  const AttentionWorkspace& workspace_;
};

LS_END_TARGET
