#include <algorithm>

#include "absl/strings/str_format.h"
#include "kernels/check/cases.h"
#include "kernels/check/exact.h"

namespace lockstep::check {
namespace {

constexpr uint64_t kSparseQueries = 81;
constexpr uint64_t kDistant = 82;
constexpr uint64_t kRecent = 83;
constexpr uint64_t kHeadWeights = 84;

std::vector<int> VisibleEntries(const BlockLayout& layout, int ratio, int row) {
  return Interval(0, (layout.At(row).position + 1) / ratio);
}

class Sparse {
 public:
  explicit Sparse(SparseSpec spec) : spec_(std::move(spec)) {}

  void Run(Rig& rig, RowRange rows) const {
    const auto cache = [&](const BlockLayout::Seen& seen, int ratio, uint64_t seed) {
      return spec_.layout.Cache(rig, rows, seen, ratio, spec_.key_dim, spec_.dtype, Noise(seed));
    };
    SparseAttentionArgs args{
        .q = rig.Input(rows, spec_.heads * spec_.key_dim, spec_.dtype, Noise(kSparseQueries)),
        .key_dim = spec_.key_dim,
        .value_dim = spec_.value_dim,
        .scale = Scale(),
        .places = spec_.layout.PlacesOf(rig, rows),
        .top_k = spec_.top_k,
        .window = spec_.window,
        .out = rig.Output(rows.count, spec_.heads * spec_.value_dim, spec_.dtype)};
    if (spec_.ratio > 0) {
      args.distant = cache([&](int row) { return Distant(row); }, spec_.ratio, kDistant);
    }
    if (spec_.top_k > 0) args.selected = rig.Array(Selected(rows));
    if (spec_.window > 0) args.recent = cache([&](int row) { return Recent(row); }, 1, kRecent);
    if (spec_.sinks) args.sinks = rig.Array({0, spec_.heads}, Sink);
    rig.ops().SparseAttention(args);
    rig.Collect(args.out);
  }

  std::vector<Bounded> Exact() const {
    std::vector<Bounded> results;
    for (int row = 0; row < spec_.layout.rows(); ++row) {
      ExactAttention attention{spec_.dtype, Scale()};
      const auto add = [&](uint64_t seed, int entry) {
        const int source = BlockLayout::Entry(spec_.layout.At(row).sequence, entry);
        const Vector& key = attention.keys.emplace_back(
            Rounded(spec_.dtype, Noise(seed), source, 0, spec_.key_dim));
        attention.values.emplace_back(key.begin(), key.begin() + spec_.value_dim);
      };
      for (const int entry : Distant(row)) add(kDistant, entry);
      for (const int entry : Recent(row)) add(kRecent, entry);
      for (int h = 0; h < spec_.heads; ++h) {
        attention.Append(
            Rounded(spec_.dtype, Noise(kSparseQueries), row, h * spec_.key_dim, spec_.key_dim),
            spec_.sinks ? Sink(h) : -kInfinity, results);
      }
    }
    return results;
  }

 private:
  // Some heads' sinks take everything, and some nothing.
  static float Sink(int head) {
    return head % 16 == 6 ? 120 : head % 16 == 9 ? -kInfinity : 2 + Noise(85, 2)(0, head);
  }

  float Scale() const { return spec_.sharpness / std::sqrt(static_cast<float>(spec_.key_dim)); }

  std::vector<int> Distant(int row) const {
    if (spec_.ratio == 0) return {};
    std::vector<int> entries = VisibleEntries(spec_.layout, spec_.ratio, row);
    if (spec_.top_k == 0 || std::ssize(entries) <= spec_.top_k) return entries;
    for (int i = 0; i < spec_.top_k; ++i) {
      std::swap(entries[i], entries[i + Hash(86, row, i) % (entries.size() - i)]);
    }
    entries.resize(spec_.top_k);
    std::ranges::sort(entries);
    return entries;
  }

  std::vector<int> Recent(int row) const {
    const int end = spec_.layout.At(row).position + 1;
    return Interval(end - spec_.window, end);
  }

  std::vector<int32_t> Selected(RowRange rows) const {
    std::vector<int32_t> selected(static_cast<size_t>(rows.count) * spec_.top_k, kNoRow);
    for (int i = 0; i < rows.count; ++i) {
      std::ranges::copy(Distant(rows.first + i), selected.begin() + int64_t{i} * spec_.top_k);
    }
    return selected;
  }

  SparseSpec spec_;
};

Values IndexKeys(const SelectSpec& spec) {
  Values noise = Noise(kDistant, 1, spec.flavor);
  if (!spec.close) return noise;
  return
      [=](int row, int col) { return col % 4 == 1 ? noise(row, col) * 0x1p-21f : noise(0, col); };
}

// Those of one row's visible entries.
std::vector<Bounded> ExactScores(const SelectSpec& spec, int row) {
  const int dim = spec.key_dim;
  const Vector q = Rounded(spec.dtype, Noise(kSparseQueries), row, 0, spec.heads * dim);
  const Vector weights = Rounded(spec.dtype, Noise(kHeadWeights), row, 0, spec.heads);
  std::vector<Bounded> scores;
  for (const int entry : VisibleEntries(spec.layout, spec.ratio, row)) {
    const int source = BlockLayout::Entry(spec.layout.At(row).sequence, entry);
    const Vector key = Rounded(spec.dtype, IndexKeys(spec), source, 0, dim);
    Vector relus;
    double carried = 0;
    for (size_t h = 0; h < weights.size(); ++h) {
      const auto [dot, bound] = ExactDot(std::span(q).subspan(h * dim, dim), key);
      relus.push_back(std::max(dot, 0.0));
      carried += std::abs(weights[h]) * bound;
    }
    scores.emplace_back(ExactDot(weights, relus)).bound += carried;
  }
  return scores;
}

// A row must be the fp64 choice, unless rounding could put a dropped entry above a kept one.
std::vector<Bounded> ExactSelection(const SelectSpec& spec) {
  std::vector<Bounded> results;
  for (int row = 0; row < spec.layout.rows(); ++row) {
    const std::vector<Bounded> scores = ExactScores(spec, row);
    std::vector<int> order = Interval(0, static_cast<int>(scores.size()));
    std::ranges::stable_sort(order, std::greater(), [&](int e) { return scores[e].value; });
    double least_kept = kInfinity, greatest_dropped = -kInfinity;
    for (int rank = 0; rank < std::ssize(order); ++rank) {
      const auto [value, bound] = scores[order[rank]];
      if (rank < spec.top_k) {
        least_kept = std::min(least_kept, value - bound);
      } else {
        greatest_dropped = std::max(greatest_dropped, value + bound);
      }
    }
    order.resize(std::min<size_t>(order.size(), spec.top_k));
    std::ranges::sort(order);
    order.resize(spec.top_k, kNoRow);
    for (const double entry : order) {
      results.push_back({entry, least_kept > greatest_dropped ? 0 : kInfinity});
    }
  }
  return results;
}

}  // namespace

OpCase SparseAttentionCase(const SparseSpec& spec) {
  const Sparse sparse(spec);
  return {.name = absl::StrFormat(
              "SparseAttention %s %d heads of %d/%d, ratio %d, top %d, window %d%s, %s",
              NameOf(spec.dtype), spec.heads, spec.key_dim, spec.value_dim, spec.ratio, spec.top_k,
              spec.window, spec.sinks ? ", sinks" : "", spec.layout.Name()),
          .rows = spec.layout.rows(),
          .run = [=](Rig& rig, RowRange rows) { sparse.Run(rig, rows); },
          .widths = {spec.key_dim, spec.value_dim},
          .exact = [=] { return sparse.Exact(); },
          .key_dim = spec.key_dim,
          .value_dim = spec.value_dim};
}

OpCase SelectCase(const SelectSpec& spec) {
  const RowsSpec q{spec.layout.rows(), spec.heads * spec.key_dim, spec.dtype, spec.flavor};
  const auto run = [=](Rig& rig, RowRange rows) {
    const auto seen = [&](int row) { return VisibleEntries(spec.layout, spec.ratio, row); };
    // kNoRow is the poison of an output array, so this one starts as something else.
    int32_t* selected = rig.Array({0, rows.count * spec.top_k}, [](int) { return -7; });
    rig.ops().Select(
        {.q = NoisyInput(rig, q, rows, kSparseQueries),
         .weights = rig.Input(rows, spec.heads, spec.dtype, Noise(kHeadWeights, 1, spec.flavor)),
         .keys = spec.layout.Cache(rig, rows, seen, spec.ratio, spec.key_dim, spec.dtype,
                                   IndexKeys(spec)),
         .places = spec.layout.PlacesOf(rig, rows),
         .top_k = spec.top_k,
         .selected = selected});
    rig.Collect(selected, rows.count * spec.top_k);
  };
  OpCase op{.name = absl::StrFormat("%s%s, %d heads, ratio %d, top %d, %s", Describe("Select", q),
                                    spec.close ? " close" : "", spec.heads, spec.ratio, spec.top_k,
                                    spec.layout.Name()),
            .rows = q.rows,
            .run = run,
            .widths = {spec.key_dim, spec.heads},
            .index_dim = spec.key_dim};
  if (spec.flavor == Flavor::kSmooth) op.exact = [=] { return ExactSelection(spec); };
  return op;
}

OpCase PoolCase(const PoolSpec& spec) {
  const RowsSpec out{spec.layout.rows(), spec.cols, spec.dtype, spec.flavor};
  const int ratio = spec.ratio;
  const int runs = spec.overlap ? 2 : 1;
  const int width = runs * spec.cols;
  const auto run = [=](Rig& rig, RowRange rows) {
    // The last `count` items of `size` tokens each, where the row ends a run.
    const auto last = [&](int count, int size) {
      return [&, count, size](int row) {
        const int end = spec.layout.At(row).position + 1;
        return end % ratio == 0 ? Interval(end / size - count, end / size) : std::vector<int>();
      };
    };
    const PagedRows both = spec.layout.Cache(rig, rows, last(runs * ratio, 1), 1, 2 * width,
                                             spec.dtype, Noise(87, 2, spec.flavor));
    const auto unwritten = [](int) { return -7; };
    PoolArgs args{
        .values = both,
        .gates = both.rows.Cols(width, width),
        .bias = rig.Array({0, ratio * width}, [bias = Noise(88)](int i) { return bias(0, i); }),
        .places = spec.layout.PlacesOf(rig, rows),
        .entries = spec.layout.Cache(rig, rows, last(1, ratio), ratio, 0, spec.dtype, {}),
        .out = rig.Output(rows.count, spec.cols, spec.dtype),
        .first_positions = rig.Array(rows, unwritten),
        .entry_rows = rig.Array(rows, unwritten)};
    args.values.rows = both.rows.Cols(0, width);
    args.entries.rows = {};
    rig.ops().Pool(args);
    rig.Collect(args.out);
    rig.Collect(args.first_positions, rows.count);
    rig.Collect(args.entry_rows, rows.count);
  };
  const std::string name = absl::StrFormat("%s, ratio %d%s, %s", Describe("Pool", out), ratio,
                                           spec.overlap ? " overlapping" : "", spec.layout.Name());
  return {name, out.rows, run, {spec.cols}};
}

}  // namespace lockstep::check
