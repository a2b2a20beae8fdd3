// Making the entries that sparse attention reads, and choosing among them.

#include "kernels/reference/reference.h"
#include "kernels/reference/sums.h"

namespace lockstep {
namespace {

// One channel of the run that starts at `first`. Its sums go by ascending position, from +0.
float PoolChannel(const PoolArgs& args, int token, int first, int channel) {
  const int ratio = args.entries.ratio;
  const bool overlaps = args.gates.cols > args.out.cols;
  std::vector<float> gates, values;
  for (int p = overlaps && first > 0 ? first - ratio : first; p < first + ratio; ++p) {
    const int row = args.values.RowOf(args.places, token, p);
    const int col = overlaps && p >= first ? args.out.cols + channel : channel;
    gates.push_back(args.gates.Get(row, col) + args.bias[p % ratio * args.gates.cols + col]);
    values.push_back(args.values.rows.Get(row, col));
  }
  float max = -kInfinity, total = 0, sum = 0;
  for (const float gate : gates) max = fmaxf(max, gate);
  for (const float gate : gates) total += Exp(gate - max);
  for (size_t i = 0; i < gates.size(); ++i) {
    const float share = RoundTo(args.out.dtype, Exp(gates[i] - max) / total);
    sum += RoundTo(args.out.dtype, values[i] * share);
  }
  return sum;
}

// The heads are added as the four lanes of an mma fragment hold them: two of every eight each. The
// models' positive scales are left out, since they cannot change a ranking.
float IndexScore(Arithmetic arithmetic, const SelectArgs& args, int token, int entry) {
  const Matrix& keys = args.keys.rows;
  const void* key = keys.Address(args.keys.RowOf(args.places, token, entry));
  std::array<float, 4> lanes{};
  for (int head = 0; head < args.weights.cols; ++head) {
    const void* q = args.q.Address(token, head * keys.cols);
    const float score = reference::Dot(arithmetic, keys.dtype, q, key, keys.cols, 0.0f);
    float& lane = lanes[head % 8 / 2];
    lane = fmaf(args.weights.Get(token, head), score > 0 ? score : 0.0f, lane);
  }
  return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
}

}  // namespace

void ReferenceOps::Pool(const PoolArgs& args) {
  const int ratio = args.entries.ratio;
  for (int token = 0; token < args.out.rows; ++token) {
    const int end = args.places.positions[token] + 1;
    const bool ends_run = end % ratio == 0;
    args.first_positions[token] = ends_run ? end - ratio : 0;
    args.entry_rows[token] =
        ends_run ? args.entries.RowOf(args.places, token, end / ratio - 1) : kNoRow;
    for (int col = 0; col < args.out.cols; ++col) {
      args.out.Set(token, col, ends_run ? PoolChannel(args, token, end - ratio, col) : 0.0f);
    }
  }
}

void ReferenceOps::Select(const SelectArgs& args) {
  for (int token = 0; token < args.q.rows; ++token) {
    std::vector<float> scores(args.keys.Visible(args.places.positions[token]));
    for (int entry = 0; entry < std::ssize(scores); ++entry) {
      scores[entry] = IndexScore(arithmetic_, args, token, entry);
    }
    std::vector<int> best = reference::Ranking(scores);
    best.resize(std::min<size_t>(best.size(), args.top_k));
    std::ranges::sort(best);
    best.resize(args.top_k, kNoRow);
    std::ranges::copy(best, args.selected + int64_t{token} * args.top_k);
  }
}

}  // namespace lockstep
