// Samples a token from each row without sorting it, a block a row.
//
// Top-k and top-p both keep the ranks from some floor up, so one radix select finds either, by
// counts or by masses.
//
// Order: none. Every sum is of integers.
// Rounding: a token's mass is ToMass(Exp(logit / temperature - max)).
// Free to vary: the number of warps, the digits, and the order of the atomics.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/radix_select.cuh"

namespace lockstep::cuda {
namespace {

static_assert(kMaxVocabulary <= kMaxRanked);

struct Shared : SelectShared {
  Candidate warp_best[kMaxWarps];
};

template <typename T>
__device__ __forceinline__ int Likeliest(Shared& shared, const Row<T>& row) {
  Candidate best;
  row.ForEach(Thread(), row.size, Threads(),
              [&](int token, float logit) { best.Consider(OrderKey(logit), token); });
  return static_cast<int>(BlockBest(best, shared.warp_best).index);
}

// The tokens lie side by side in ascending id, and the random word points into them. One pass
// finds the warp's share that it points into, and the whole block then searches that share.
template <typename T, typename MassOf>
__device__ __forceinline__ void SampleToken(Shared& shared, const Row<T>& row, uint64_t random,
                                            MassOf mass_of, int32_t* out) {
  const int per_warp = CeilDiv(row.size, Threads()) * kWarpSize;
  uint64_t length = 0;
  const auto add = [&](int token, float logit) { length += mass_of(token, logit); };
  row.ForEach(Warp() * per_warp + Lane(), min((Warp() + 1) * per_warp, row.size), kWarpSize, add);
  const Stretch coarse = LayOut(shared, length);
  const uint64_t point = ShareOf(coarse.total, random);
  if (coarse.Holds(point)) shared.hit = {.index = Warp(), .point = point - coarse.warp_start};
  __syncthreads();

  const Hit hit = shared.hit;
  const int per_thread = CeilDiv(per_warp, Threads());
  int token = hit.index * per_warp + Thread() * per_thread;
  length = 0;
  row.ForEach(token, min(token + per_thread, min((hit.index + 1) * per_warp, row.size)), 1, add);
  const Stretch fine = LayOut(shared, length);
  if (!fine.Holds(hit.point)) return;
  for (uint64_t reached = fine.start;; ++token) {
    reached += mass_of(token, ToFloat(row.values[token]));
    if (reached > hit.point) break;
  }
  *out = token;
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
__global__ void __launch_bounds__(kMaxThreads) SampleKernel(SampleArgs args) {
  AwaitEarlierKernels();
  Shared& shared = *SharedMemory<Shared>();
  const Row<T> row{static_cast<const T*>(args.logits.Address(blockIdx.x)), args.logits.cols};
  const SamplingRow rule = args.rows[blockIdx.x];
  int32_t* out = args.token_ids + blockIdx.x;

  const int likeliest = Likeliest(shared, row);  // A NaN ranks first.
  const bool greedy = rule.temperature == 0;
  const float max = ToFloat(row.values[likeliest]) / (greedy ? 1.0f : rule.temperature);
  const bool finite = fabsf(max) < kInfinity;
  const int words = KeptWords(row.size);
  uint32_t* kept = args.kept != nullptr ? args.kept + int64_t{words} * blockIdx.x : nullptr;
  if (kept != nullptr && !(finite && rule.truncates())) {
    for (int word = Thread(); word < words; word += Threads()) kept[word] = 0;
    kept = nullptr;
  }
  if (greedy || !finite) {
    if (Thread() == 0) *out = finite ? likeliest : kNoToken;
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
  SampleToken(shared, row, rule.random, kept_mass_of, out);
}

}  // namespace

void Sample(Stream& stream, const SampleArgs& args) {
  stream.Launch("Sample",
                args.logits.dtype == DType::kBf16 ? SampleKernel<Bf16> : SampleKernel<float>,
                LaunchShape{.blocks = args.logits.rows,
                            .threads = ThreadsFor(args.logits.cols, 16 * kWarpSize),
                            .shared_bytes = sizeof(Shared)},
                args);
}

}  // namespace lockstep::cuda
