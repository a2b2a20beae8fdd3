// Samples a token from each row without sorting it.
//
// Top-k and top-p both keep the ranks from some floor up, so one radix select finds either, by
// counts or by masses.
//
// Order: none. Every sum is of integers.
// Rounding: a token's mass is ToMass(Exp(logit / temperature - max)).
// Free to vary: the number of warps and of a row's parts, the digits, and the order of the atomics.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/logit_rows.cuh"
#include "kernels/cuda/radix_select.cuh"

namespace lockstep::cuda {
namespace {

static_assert(kMaxVocabulary <= kMaxRanked);

struct Params {
  SampleArgs args;
  uint64_t* masses;  // [row][part], if rows have several parts
  uint32_t* arrivals;
};

struct Shared : SelectShared {
  Candidate warp_best[kMaxWarps];
  float warp_maxima[kMaxWarps];
  Hit part_hit;
  uint32_t arrives_last;
};

template <typename T>
__device__ __forceinline__ int Likeliest(Shared& shared, const Row<T>& row) {
  Candidate best;
  row.ForEach(Thread(), row.size, Threads(),
              [&](int token, float logit) { best.Consider(OrderKey(logit), token); });
  return static_cast<int>(BlockBest(best, shared.warp_best).index);
}

template <typename T>
__device__ __forceinline__ Row<T> PartOf(const Row<T>& row, int part) {
  const int share = CeilDiv(row.size, Parts());
  const int first = min(part * share, row.size);
  return {row.values + first, min(share, row.size - first)};
}

// The block weighs its part of the row. If it is the last to do so, it leaves in `part_hit` where
// the random word points, and returns true.
template <typename T, typename MassOf>
__device__ __forceinline__ bool FindPart(const Params& params, Shared& shared, const Row<T>& row,
                                         uint64_t random, MassOf mass_of) {
  const Row<T> part = PartOf(row, Part());
  uint64_t length = 0;
  part.ForEach(Thread(), part.size, Threads(), [&](int, float logit) { length += mass_of(logit); });
  uint64_t* masses = params.masses + int64_t{Parts()} * blockIdx.x;
  const uint64_t mass = LayOut(shared, length).total;
  if (Thread() == 0) masses[Part()] = mass;
  if (!ArrivesLast(params.arrivals + blockIdx.x, Parts(), &shared.arrives_last)) return false;

  const Stretch stretch = LayOut(shared, Thread() < Parts() ? masses[Thread()] : 0);
  const uint64_t point = ShareOf(stretch.total, random);
  if (stretch.Holds(point)) shared.part_hit = {.index = Thread(), .point = point - stretch.start};
  __syncthreads();
  return true;
}

// The tokens lie side by side in ascending id, and point_of(their mass) points into them. One pass
// finds the warp's share that it points into, and the whole block then searches that share. One
// thread returns the token, and the others kNoToken.
template <typename T, typename PointOf, typename MassOf>
__device__ __forceinline__ int FindToken(Shared& shared, const Row<T>& row, PointOf point_of,
                                         MassOf mass_of) {
  const int per_warp = CeilDiv(row.size, Threads()) * kWarpSize;
  uint64_t length = 0;
  const auto add = [&](int token, float logit) { length += mass_of(token, logit); };
  row.ForEach(Warp() * per_warp + Lane(), min((Warp() + 1) * per_warp, row.size), kWarpSize, add);
  const Stretch coarse = LayOut(shared, length);
  const uint64_t point = point_of(coarse.total);
  if (coarse.Holds(point)) shared.hit = {.index = Warp(), .point = point - coarse.warp_start};
  __syncthreads();

  const Hit hit = shared.hit;
  const int per_thread = CeilDiv(per_warp, Threads());
  int token = hit.index * per_warp + Thread() * per_thread;
  length = 0;
  row.ForEach(token, min(token + per_thread, min((hit.index + 1) * per_warp, row.size)), 1, add);
  const Stretch fine = LayOut(shared, length);
  if (!fine.Holds(hit.point)) return kNoToken;
  for (uint64_t reached = fine.start;; ++token) {
    reached += mass_of(token, ToFloat(row.values[token]));
    if (reached > hit.point) return token;
  }
}

// Records the tokens that have mass, a warp a word, and bans the others.
template <typename MassOf>
__device__ __forceinline__ void KeepOnly(const Matrix& logits, MassOf mass_of, uint32_t* words) {
  for (int word = Warp(); word < KeptWords(logits.cols); word += Warps()) {
    const int token = word * kWarpSize + Lane();
    const bool kept = token < logits.cols && mass_of(token, logits.Get(0, token)) != 0;
    if (token < logits.cols && !kept) logits.Set(0, token, -kInfinity);
    const uint32_t bits = __ballot_sync(kAllLanes, kept);
    if (Lane() == 0) words[word] = bits;
  }
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) SampleKernel(Params params) {
  AwaitEarlierKernels();
  const SampleArgs& args = params.args;
  Shared& shared = *SharedMemory<Shared>();
  const Row<T> row{static_cast<const T*>(args.logits.Address(blockIdx.x)), args.logits.cols};
  const SamplingRow rule = args.rows[blockIdx.x];
  int32_t* out = args.token_ids + blockIdx.x;

  const bool greedy = rule.temperature == 0;
  // A select takes the whole row, and the first block does it alone.
  const bool in_parts = Parts() > 1 && !greedy && !rule.truncates();
  if (Part() > 0 && !in_parts) return;

  const int likeliest = greedy ? Likeliest(shared, row) : kNoToken;  // A NaN ranks first.
  const float max = greedy ? ToFloat(row.values[likeliest])
                           : RowMax(row.values, row.size, shared.warp_maxima) / rule.temperature;
  const bool finite = fabsf(max) < kInfinity;
  const int words = KeptWords(row.size);
  uint32_t* kept = args.kept != nullptr ? args.kept + int64_t{words} * blockIdx.x : nullptr;
  if (kept != nullptr && !(finite && rule.truncates())) {
    for (int word = Thread(); word < words && Part() == 0; word += Threads()) kept[word] = 0;
    kept = nullptr;
  }
  if (greedy || !finite) {
    if (Thread() == 0 && Part() == 0) *out = finite ? likeliest : kNoToken;
    return;
  }

  const auto mass_of = [&](float logit) { return ToMass(Exp(logit / rule.temperature - max)); };
  uint64_t floor = 0;
  if (rule.top_k > 0 && rule.top_k < row.size) floor = TopKFloor(shared, row, rule.top_k);
  if (rule.top_p < 1) {
    floor = RaiseFloor(shared, row, floor, mass_of,
                       [&](uint64_t total) { return TopPMass(total, rule.top_p); });
  }
  const uint64_t least_mass = ToMass(rule.min_p);
  const auto kept_mass_of = [&](int token, float logit) {
    const uint64_t mass = RankOf(token, logit) >= floor ? mass_of(logit) : 0;
    return mass >= least_mass ? mass : 0;
  };
  if (kept != nullptr) {
    KeepOnly(args.logits.Rows(static_cast<int>(blockIdx.x), 1), kept_mass_of, kept);
    __syncthreads();
  }
  if (in_parts && !FindPart(params, shared, row, rule.random, mass_of)) return;

  const Row<T> searched = in_parts ? PartOf(row, shared.part_hit.index) : row;
  const auto point_of = [&](uint64_t mass) {
    return in_parts ? shared.part_hit.point : ShareOf(mass, rule.random);
  };
  const int token = FindToken(shared, searched, point_of, kept_mass_of);
  if (token != kNoToken) *out = static_cast<int>(searched.values - row.values) + token;
}

}  // namespace

void Sample(Stream& stream, const SampleArgs& args) {
  const Workspace& workspace = stream.workspace();
  stream.Launch(
      "Sample", args.logits.dtype == DType::kBf16 ? SampleKernel<Bf16> : SampleKernel<float>,
      LaunchShape{.blocks = args.logits.rows,
                  .blocks_y = PartsOfRow(stream, args.logits, kMostParts * sizeof(uint64_t)),
                  .threads = ThreadsFor(args.logits.cols, 16 * kWarpSize),
                  .shared_bytes = sizeof(Shared)},
      Params{args, static_cast<uint64_t*>(workspace.data), workspace.counters});
}

}  // namespace lockstep::cuda
