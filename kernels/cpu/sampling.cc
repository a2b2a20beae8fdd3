// From logits to tokens and log-probs.
//
// Order: a log-prob's denominator is a warp sum. Sampling adds integer masses, which have no order,
// and finds the ends of top-k and top-p by bisection and then radix selection, without sorting.
// Rounding: fp32 throughout. A mass is truncated to 40 fractional bits.
// May vary: the vector width, where the bisection probes, and which thread takes a row.

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row.h"

LS_BEGIN_TARGET
namespace {

constexpr int kCyclesPerLogit = 2;
// Tokens whose masses are added in 32-bit lanes.
constexpr int kMassBlock = 1024;
constexpr int kDigitBits = 11;
// A probe of the whole row costs about as much as ranking one in this many of its tokens.
constexpr int kProbeCost = 8;
constexpr int kMostProbes = 12;

struct Candidate {
  uint32_t key;  // OrderKey of its logit
  int32_t token;

  // The greater logit ranks higher, and then the lower id.
  uint64_t rank() const { return uint64_t{key} << 32 | ~static_cast<uint32_t>(token); }
};

struct Workspace {
  float* relative;  // each token's probability over the likeliest one's; 0 if it is dropped
  uint64_t* block_masses;
  Candidate* candidates;
  uint64_t* histogram;
};

// One row of logits, as sampling sees it.
struct Distribution {
  Matrix logits;
  float temperature;
  float max;  // of logit / temperature

  LS_INLINE Vec LogRelative(Vec values) const { return values / Splat(temperature) - Splat(max); }
};

// ToMass through a signed conversion, which every CPU has.
uint64_t MassOf(float relative) { return static_cast<int64_t>(relative * 0x1p40f); }

// NaN if the row holds one.
float GreatestLogit(Row logits, int count) {
  Vec greatest = Splat(-kInfinity);
  uint32_t nans = 0;
  ForEachVector(count, [&](int i, int n) {
    const Vec values = FillBeyond(n, logits.Get(i, n), -kInfinity);
    nans |= LaneBits(IsNaN(values));
    greatest = Max(greatest, values);
  });
  return nans != 0 ? NAN : GreatestLane(greatest);
}

int32_t FirstTokenWith(float greatest, Row logits, int count) {
  for (int i = 0;; i += kLanes) {
    const int n = std::min(kLanes, count - i);
    const int less = std::countr_one(LaneBits(Lt(logits.Get(i, n), Splat(greatest))));
    if (less < n) return i + less;
  }
}

// Fills `block_masses` from relative_of(logits, relative), and returns the total. A mass is cut
// into two parts of 20 bits; both the cut and the scaling are exact.
template <typename RelativeOf>
LS_INLINE uint64_t Weigh(const Matrix& row, const Workspace& workspace,
                         const RelativeOf& relative_of) {
  uint64_t total = 0;
  for (int first = 0; first < row.cols; first += kMassBlock) {
    const Row logits(row, 0, first);
    Words upper = SplatWord(0);
    Words lower = SplatWord(0);
    ForEachVector(std::min(kMassBlock, row.cols - first), [&](int i, int n) {
      const Vec values = FillBeyond(n, logits.Get(i, n), -kInfinity);
      const Vec scaled = relative_of(values, workspace.relative + first + i) * Splat(0x1p20f);
      const Words whole = Truncate(scaled);
      upper = Add(upper, whole);
      lower = Add(lower, Truncate((scaled - ToFloat(whole)) * Splat(0x1p20f)));
    });
    uint32_t lanes[2][kLanes];
    StoreWords(upper, lanes[0]);
    StoreWords(lower, lanes[1]);
    uint64_t mass = 0;
    for (int i = 0; i < kLanes; ++i) mass += (uint64_t{lanes[0][i]} << 20) + lanes[1][i];
    workspace.block_masses[first / kMassBlock] = mass;
    total += mass;
  }
  return total;
}

LS_INLINE Vec Stored(Vec values, float* to) {
  Store(values, to);
  return values;
}

int32_t TokenAt(uint64_t point, const Workspace& workspace) {
  int block = 0;
  for (; point >= workspace.block_masses[block]; ++block) point -= workspace.block_masses[block];
  for (int32_t token = block * kMassBlock;; ++token) {
    const uint64_t mass = MassOf(workspace.relative[token]);
    if (point < mass) return token;
    point -= mass;
  }
}

// The tokens whose logits lie above a bound.
struct Tally {
  float bound = kInfinity;
  uint64_t tokens = 0;
  uint64_t mass = 0;
};

Tally TallyAbove(float bound, const Matrix& logits, const Workspace& workspace) {
  uint64_t tokens = 0;
  const uint64_t mass = Weigh(logits, workspace, [&](Vec values, const float* relative) {
    const Mask above = Lt(Splat(bound), values);
    tokens += std::popcount(LaneBits(above));
    return IfThenElse(above, Load(relative), Splat(0));
  });
  return {bound, tokens, mass};
}

// The tokens whose logits lie in (low, high], in ascending id.
std::span<Candidate> ListBetween(float low, float high, const Matrix& row, Candidate* candidates) {
  const Row logits(row, 0);
  size_t count = 0;
  ForEachVector(row.cols, [&](int i, int n) {
    const Vec values = FillBeyond(n, logits.Get(i, n), -kInfinity);
    uint32_t lanes = LaneBits(Lt(Splat(low), values)) & ~LaneBits(Lt(Splat(high), values));
    for (; lanes != 0; lanes &= lanes - 1) {
      const int32_t token = i + std::countr_zero(lanes);
      candidates[count++] = {OrderKey(row.Get(0, token)), token};
    }
  });
  return {candidates, count};
}

// Of the fewest best candidates whose weights reach `needed`, finds the last. Returns it, and then
// those that tie with it and lose by their ids; or nothing, if all together fall short.
template <typename WeightOf>
std::span<Candidate> FindLast(std::span<Candidate> candidates, uint64_t needed,
                              const WeightOf& weight_of, uint64_t* histogram) {
  constexpr int kDigits = 1 << kDigitBits;
  for (const int shift : {32 - kDigitBits, 32 - 2 * kDigitBits, 0}) {
    const auto digit_of = [=](Candidate c) { return static_cast<int>((c.key >> shift) % kDigits); };
    std::fill_n(histogram, kDigits, 0);
    for (const Candidate c : candidates) histogram[digit_of(c)] += weight_of(c);
    int digit = kDigits - 1;
    for (; digit >= 0 && histogram[digit] < needed; --digit) needed -= histogram[digit];
    const auto others =
        std::ranges::remove_if(candidates, [=](Candidate c) { return digit_of(c) != digit; });
    candidates = candidates.first(candidates.size() - others.size());
  }
  for (; !candidates.empty() && weight_of(candidates[0]) < needed;
       candidates = candidates.subspan(1)) {
    needed -= weight_of(candidates[0]);
  }
  return candidates;
}

// Drops all but the fewest best tokens whose `weight` reaches `needed`, and returns their mass.
uint64_t KeepBest(const Distribution& distribution, uint64_t Tally::* weight, uint64_t needed,
                  const Workspace& workspace) {
  const Matrix& logits = distribution.logits;
  // Above `low` there is enough, and above `high` there is not, wherever the probes fall.
  Tally low{-kInfinity, static_cast<uint64_t>(logits.cols)}, high;
  const uint64_t few = logits.cols / kProbeCost;
  float near = 0, far = kInfinity;
  for (int probe = 0; probe < kMostProbes && low.tokens - high.tokens > few; ++probe) {
    const float depth = far < kInfinity ? (near + far) / 2 : std::max(1.5f * near, 8.0f);
    const Tally tally =
        TallyAbove((distribution.max - depth) * distribution.temperature, logits, workspace);
    const bool enough = tally.*weight >= needed;
    (enough ? low : high) = tally;
    (enough ? far : near) = depth;
  }

  const auto weight_of = [&](Candidate c) {
    return weight == &Tally::mass ? MassOf(workspace.relative[c.token]) : 1;
  };
  const std::span<const Candidate> last =
      FindLast(ListBetween(low.bound, high.bound, logits, workspace.candidates),
               needed - high.*weight, weight_of, workspace.histogram);
  for (size_t i = 1; i < last.size(); ++i) workspace.relative[last[i].token] = 0;
  const Vec least = Splat(last.empty() ? -kInfinity : logits.Get(0, last[0].token));
  return Weigh(logits, workspace, [&](Vec values, float* relative) {
    return Stored(IfThenElse(Lt(values, least), Splat(0), Load(relative)), relative);
  });
}

// Records the tokens that have mass in `words`, which are zero, and bans the others.
void KeepOnly(const Matrix& row, const float* relative, uint32_t* words) {
  const Row logits(row, 0);
  ForEachVector(row.cols, [&](int i, int n) {
    const Mask dropped = Lt(Load(relative + i), Splat(0x1p-40f));
    words[i / 32] |= (~LaneBits(dropped) & ((1u << n) - 1)) << i % 32;
    logits.Set(i, n, IfThenElse(dropped, Splat(-kInfinity), logits.Get(i, n)));
  });
}

int32_t SampleToken(const Matrix& logits, const SamplingRow& row, uint32_t* kept_words,
                    const Workspace& workspace) {
  if (kept_words != nullptr) std::fill_n(kept_words, KeptWords(logits.cols), 0);
  const bool greedy = row.temperature == 0;
  const float greatest = GreatestLogit(Row(logits, 0), logits.cols);
  const float max = greedy ? greatest : greatest / row.temperature;
  if (!std::isfinite(max)) return kNoToken;
  if (greedy) return FirstTokenWith(greatest, Row(logits, 0), logits.cols);

  const Distribution distribution{logits, row.temperature, max};
  uint64_t total = Weigh(logits, workspace, [&](Vec values, float* relative) {
    return Stored(Exp(distribution.LogRelative(values)), relative);
  });
  if (row.top_k > 0 && row.top_k < logits.cols) {
    total = KeepBest(distribution, &Tally::tokens, row.top_k, workspace);
  }
  if (row.top_p < 1) {
    total = KeepBest(distribution, &Tally::mass, TopPMass(total, row.top_p), workspace);
  }
  if (row.min_p > 0) {
    const Vec least = Splat(static_cast<float>(ToMass(row.min_p)) * 0x1p-40f);  // exactly
    total = Weigh(logits, workspace, [&](Vec, float* relative) {
      return Stored(IfThenElse(Lt(Load(relative), least), Splat(0), Load(relative)), relative);
    });
  }
  if (kept_words != nullptr && row.truncates()) KeepOnly(logits, workspace.relative, kept_words);
  return TokenAt(ShareOf(total, row.random), workspace);
}

// Fills `ids` with the tokens of the greatest logits, best first. They form a heap meanwhile, with
// the worst on top, and a vector that holds nothing better is passed over.
void FindBest(const Matrix& logits, std::span<int32_t> ids) {
  const auto rank = [&](int32_t id) { return Candidate{OrderKey(logits.Get(0, id)), id}.rank(); };
  const int count = static_cast<int>(ids.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::make_heap(ids, std::greater(), rank);
  const Row rest(logits, 0, count);
  ForEachVector(logits.cols - count, [&](int i, int n) {
    const Vec values = rest.Get(i, n);
    if ((LaneBits(Lt(Splat(logits.Get(0, ids[0])), values)) | LaneBits(IsNaN(values))) == 0) return;
    for (int32_t id = count + i; id < count + i + n; ++id) {
      if (rank(id) < rank(ids[0])) continue;
      std::ranges::pop_heap(ids, std::greater(), rank);
      ids.back() = id;
      std::ranges::push_heap(ids, std::greater(), rank);
    }
  });
  std::ranges::sort_heap(ids, std::greater(), rank);
}

// The token's place in FindBest's order, from 1.
int32_t PlaceOf(int32_t token, const Matrix& logits) {
  if (token == kNoToken) return 0;
  const auto rank = [&](int32_t id) { return Candidate{OrderKey(logits.Get(0, id)), id}.rank(); };
  const uint64_t own = rank(token);
  int32_t place = 1;
  for (int32_t id = 0; id < logits.cols; ++id) place += rank(id) > own;
  return place;
}

void RowLogProbs(const LogProbsArgs& args, int index) {
  const Matrix logits = args.logits.Rows(index, 1);
  const float temperature = args.temperatures[index];
  const Row row(logits, 0);
  // Division keeps the order, so the greatest quotient is that of the greatest logit.
  const Distribution distribution{logits, temperature,
                                  GreatestLogit(row, logits.cols) / temperature + 0.0f};
  const float log_total = Log(WarpSum(logits.cols, [&](int i, int n, Vec sums) {
    return sums + FillBeyond(n, Exp(distribution.LogRelative(row.Get(i, n))), 0);
  }));
  const auto logprob = [&](int32_t token) {
    return (logits.Get(0, token) / temperature - distribution.max) - log_total;
  };
  args.out[index] = args.token_ids[index] == kNoToken ? NAN : logprob(args.token_ids[index]);
  if (args.ranks != nullptr) args.ranks[index] = PlaceOf(args.token_ids[index], logits);

  if (args.top == 0) return;
  const std::span<int32_t> ids(args.top_ids + index * args.top, args.top);
  FindBest(logits, ids);
  std::ranges::transform(ids, args.top_out + index * args.top, logprob);
}

}  // namespace

void Penalize(Context& /*context*/, const PenalizeArgs& args) {
  for (const Penalty& penalty : std::span(args.penalties, args.count)) {
    const float logit = args.logits.Get(penalty.row, penalty.token);
    args.logits.Set(penalty.row, penalty.token, penalty.Apply(logit));
  }
}

void Sample(Context& context, const SampleArgs& args) {
  const int count = args.logits.cols;
  const auto layout = [&](Arena& arena) {
    return Workspace{.relative = arena.Take<float>(RoundUp(count, kLanes)),
                     .block_masses = arena.Take<uint64_t>(CeilDiv(count, kMassBlock)),
                     .candidates = arena.Take<Candidate>(count),
                     .histogram = arena.Take<uint64_t>(1 << kDigitBits)};
  };
  context.per_thread.Reserve(layout);
  const Loop loop = LoopOver(args.logits.rows, kCyclesPerLogit * count);
  context.pool.Run(loop, [&](int begin, int end, int thread) {
    const Workspace workspace = context.per_thread.Get(layout, thread);
    for (int row = begin; row < end; ++row) {
      uint32_t* kept = args.kept != nullptr ? args.kept + int64_t{row} * KeptWords(count) : nullptr;
      args.token_ids[row] = SampleToken(args.logits.Rows(row, 1), args.rows[row], kept, workspace);
    }
  });
}

void Feed(Context& /*context*/, const FeedArgs& args) {
  for (int32_t& id : std::span(args.token_ids, args.count)) id = std::max(args.sampled[id], 0);
}

void LogProbs(Context& context, const LogProbsArgs& args) {
  const Loop loop = LoopOver(args.logits.rows, kCyclesPerLogit * args.logits.cols);
  context.pool.Run(loop, [&](int begin, int end, int) {
    for (int row = begin; row < end; ++row) RowLogProbs(args, row);
  });
}

LS_END_TARGET
