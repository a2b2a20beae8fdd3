// Compresses runs of tokens into entries. Channels lie across the lanes.
//
// Order: a channel's denominator and its result are each added by ascending position, from +0.
// Rounding: each share, each product and the result are rounded to the output type.
// May vary: the vector width, and which thread takes which channels.

#include <algorithm>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row.h"

LS_BEGIN_TARGET
namespace {

constexpr int kTaskCols = 256;

// Where a position's channels for a task begin.
struct Term {
  Row gate;
  Row bias;
  Row value;
};

// Each array has room for two runs.
struct Workspace {
  Term* terms;
  float* powers;  // a vector for each position
};

// Returns how many positions the run from `first` takes in.
int LocateTerms(const PoolArgs& args, int token, int first, int first_col, Term* terms) {
  const int ratio = args.entries.ratio;
  const bool overlaps = args.gates.cols > args.out.cols;
  const int begin = overlaps ? std::max(0, first - ratio) : first;
  for (int position = begin; position < first + ratio; ++position) {
    const int row = args.values.RowOf(args.places, token, position);
    const int col = first_col + (overlaps && position >= first ? args.out.cols : 0);
    *terms++ = {Row(args.gates, row, col),
                Row(args.bias + position % ratio * args.gates.cols + col),
                Row(args.values.rows, row, col)};
  }
  return first + ratio - begin;
}

// A NaN gate makes its channel NaN through the denominator, whatever the maximum becomes.
Vec PoolChannels(DType dtype, const Workspace& workspace, int count, int i, int n) {
  const auto [terms, powers] = workspace;
  Vec max = Splat(-kInfinity);
  for (int t = 0; t < count; ++t) {
    const Vec gate = terms[t].gate.Get(i, n) + terms[t].bias.Get(i, n);
    Store(gate, powers + t * kLanes);
    max = Max(max, gate);
  }
  Vec total = Splat(0);
  for (int t = 0; t < count; ++t) {
    const Vec power = Exp(Load(powers + t * kLanes) - max);
    Store(power, powers + t * kLanes);
    total = total + power;
  }
  Vec sum = Splat(0);
  for (int t = 0; t < count; ++t) {
    const Vec share = RoundTo(dtype, Load(powers + t * kLanes) / total);
    sum = sum + RoundTo(dtype, terms[t].value.Get(i, n) * share);
  }
  return sum;
}

void PoolToken(const PoolArgs& args, int token, int first_col, const Workspace& workspace) {
  const int ratio = args.entries.ratio;
  const int first = args.places.positions[token] + 1 - ratio;
  const bool complete = first % ratio == 0;
  if (first_col == 0) {
    args.first_positions[token] = complete ? first : 0;
    args.entry_rows[token] =
        complete ? args.entries.RowOf(args.places, token, first / ratio) : kNoRow;
  }
  // No terms add up to +0.
  const int count = complete ? LocateTerms(args, token, first, first_col, workspace.terms) : 0;
  const Row out(args.out, token, first_col);
  ForEachVector(std::min(kTaskCols, args.out.cols - first_col), [&](int i, int n) {
    out.Set(i, n, PoolChannels(args.out.dtype, workspace, count, i, n));
  });
}

}  // namespace

void Pool(Context& context, const PoolArgs& args) {
  const auto layout = [&](Arena& arena) {
    const int terms = 2 * args.entries.ratio;
    return Workspace{arena.Take<Term>(terms), arena.Take<float>(terms * kLanes)};
  };
  context.per_thread.Reserve(layout);
  const int parts = CeilDiv(args.out.cols, kTaskCols);
  const Loop loop = LoopOver(args.out.rows * parts, 4 * kTaskCols);
  context.pool.Run(loop, [&](int begin, int end, int thread) {
    const Workspace workspace = context.per_thread.Get(layout, thread);
    for (int task = begin; task < end; ++task) {
      PoolToken(args, task / parts, task % parts * kTaskCols, workspace);
    }
  });
}

LS_END_TARGET
