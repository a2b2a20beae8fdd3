// XXH3's accumulators for the served values of many matrices, and whether all of those are finite.
//
// XXH3 adds up the 16 stripes of each 1 KiB block, and then scrambles the accumulators. Only the
// scrambling is a chain. So eight warps work out the sums of 64 blocks, four lanes to a block,
// while a ninth scrambles the previous 64.
//
// Order: the sums are of integers, and have none.
// Rounding: as StoredMatrix says.
// Free to vary: everything else.

#include "kernels/cuda/stored_matrix.cuh"
#include "kernels/cuda/weight_kernels.h"

namespace lockstep::cuda {
namespace {

using xxh3::kAccumulators;
using xxh3::kStripeBytes;

constexpr int kBlockStripes = 16;
constexpr int kStripeLanes = kStripeBytes / sizeof(Chunk);
constexpr int kRoundBlocks = 64;
constexpr int kSummingThreads = kRoundBlocks * kStripeLanes;
constexpr int kHashThreads = kSummingThreads + kWarpSize;

struct HashShared {
  uint64_t sums[2][kRoundBlocks][kAccumulators];
  uint64_t secret[xxh3::kSecretWords];
  uint32_t not_finite;
};

// Adding one to the exponent of a magnitude carries into the sign's place just if it is not finite.
class FiniteCheck {
 public:
  __device__ __forceinline__ explicit FiniteCheck(DType dtype)
      : signs_(dtype == DType::kBf16 ? 0x80008000u : 0x80000000u) {}

  __device__ __forceinline__ void Add(uint32_t word) { sums_ |= (word & ~signs_) + (signs_ >> 8); }
  __device__ __forceinline__ bool failed() const { return (sums_ & signs_) != 0; }

 private:
  uint32_t signs_;
  uint32_t sums_ = 0;
};

// What a block adds to two neighbouring accumulators.
struct PairSums {
  uint64_t even = 0;
  uint64_t odd = 0;

  __device__ __forceinline__ void Add(const Chunk& chunk, const uint64_t* key, FiniteCheck& check) {
    const uint64_t first = uint64_t{chunk.words[1]} << 32 | chunk.words[0];
    const uint64_t second = uint64_t{chunk.words[3]} << 32 | chunk.words[2];
    even += second + ProductOfHalves(first ^ key[0]);
    odd += first + ProductOfHalves(second ^ key[1]);
#pragma unroll
    for (const uint32_t word : chunk.words) check.Add(word);
  }

  static __device__ __forceinline__ uint64_t ProductOfHalves(uint64_t word) {
    return (word & 0xffffffffu) * (word >> 32);
  }
};

// This lane's chunk of each stripe of a whole block, with kBatch of them in flight.
template <Reading kReading, int kBatch>
__device__ __forceinline__ PairSums SumWholeBlock(const StoredMatrix& matrix, int64_t first,
                                                  const uint64_t* secret, FiniteCheck& check) {
  const int stripe_values = kStripeLanes * ValuesInChunk(matrix.served);
  PairSums sums;
#pragma unroll 1
  for (int stripe = 0; stripe < kBlockStripes; stripe += kBatch) {
    Chunk chunks[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      chunks[i] = ServedChunk<kReading>(matrix, first + (stripe + i) * stripe_values);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sums.Add(chunks[i], secret + stripe + i, check);
  }
  return sums;
}

// The input's last 64 bytes are a stripe of their own, which follows the `stripes` before it.
__device__ __forceinline__ PairSums SumBlock(const StoredMatrix& matrix, int64_t block,
                                             int64_t stripes, const uint64_t* secret,
                                             const xxh3::Keys& keys, FiniteCheck& check) {
  const int lane = Thread() % kStripeLanes;
  const int chunk_values = ValuesInChunk(matrix.served);
  const int stripe_values = kStripeLanes * chunk_values;
  const int64_t first = block * kBlockStripes * stripe_values + lane * chunk_values;
  const int64_t left = stripes - block * kBlockStripes;
  const bool whole = left >= kBlockStripes;
  secret += 2 * lane;
  if (whole && ReadingOf(matrix) == Reading::kAsServed) {
    return SumWholeBlock<Reading::kAsServed, kBlockStripes>(matrix, first, secret, check);
  }
  if (whole && ReadingOf(matrix) == Reading::kF32AsBf16) {
    return SumWholeBlock<Reading::kF32AsBf16, kBlockStripes / 2>(matrix, first, secret, check);
  }
  PairSums sums;
  const int count = whole ? kBlockStripes : static_cast<int>(left) + 1;
#pragma unroll 1
  for (int stripe = 0; stripe < count; ++stripe) {
    const bool last = stripe == left;
    const int64_t at = last ? matrix.rows * matrix.cols - stripe_values + lane * chunk_values
                            : first + stripe * stripe_values;
    sums.Add(ServedChunk<Reading::kAny>(matrix, at),
             last ? keys.last_stripe + 2 * lane : secret + stripe, check);
  }
  return sums;
}

// Adds the sums of a round's blocks, of which `whole` or all 64 are scrambled, to one accumulator.
__device__ __forceinline__ uint64_t Chain(uint64_t accumulator, const uint64_t* sums, int64_t whole,
                                          uint64_t key) {
  const int count = whole < kRoundBlocks ? static_cast<int>(whole) : kRoundBlocks;
#pragma unroll 8
  for (int block = 0; block < count; ++block) {
    accumulator += sums[block * kAccumulators];
    accumulator = (accumulator ^ (accumulator >> 47) ^ key) * xxh3::kPrime32A;
  }
  return count < kRoundBlocks ? accumulator + sums[count * kAccumulators] : accumulator;
}

__device__ __forceinline__ void AccumulateLong(const HashJob& job, const xxh3::Keys& keys,
                                               HashShared& shared, FiniteCheck& check) {
  const int64_t stripes = (job.matrix.ServedBytes() - 1) / kStripeBytes;
  const int64_t last_block = stripes / kBlockStripes;
  const int own = Thread() - kSummingThreads;
  const bool chains = own >= 0 && own < kAccumulators;
  uint64_t accumulator = chains ? keys.initial[own] : 0;
  int side = 0;
  // The chain is one round behind.
  for (int64_t start = 0; start <= last_block + kRoundBlocks; start += kRoundBlocks, side ^= 1) {
    const int place = Thread() / kStripeLanes;
    if (own < 0 && start + place <= last_block) {
      const PairSums sums =
          SumBlock(job.matrix, start + place, stripes, shared.secret, keys, check);
      uint64_t* pair = &shared.sums[side][place][Thread() % kStripeLanes * 2];
      pair[0] = sums.even;
      pair[1] = sums.odd;
    } else if (chains && start > 0) {
      accumulator =
          Chain(accumulator, &shared.sums[side ^ 1][0][own], last_block - (start - kRoundBlocks),
                shared.secret[xxh3::kSecretWords - kAccumulators + own]);
    }
    __syncthreads();
  }
  if (chains) job.state->words[own] = accumulator;
}

__device__ __forceinline__ void KeepShort(const HashJob& job, FiniteCheck& check) {
  const int count = static_cast<int>(job.matrix.rows) * job.matrix.cols;
  if (Thread() >= count) return;
  const float value = ServedValue(job.matrix, Thread());
  check.Add(BitsOf(value));
  Matrix::Dense(job.state->words, job.matrix.served, 1, count).Set(0, Thread(), value);
}

__global__ void __launch_bounds__(kHashThreads) HashWeightsKernel(HashWeightsParams params) {
  AwaitEarlierKernels();
  HashShared& shared = *SharedMemory<HashShared>();
  const HashJob job = params.jobs[blockIdx.x];
  if (Thread() < xxh3::kSecretWords) shared.secret[Thread()] = params.keys->secret[Thread()];
  if (Thread() == 0) shared.not_finite = 0;
  __syncthreads();

  FiniteCheck check(job.matrix.served);
  if (job.matrix.ServedBytes() > xxh3::kLongestShortInput) {
    AccumulateLong(job, *params.keys, shared, check);
  } else {
    KeepShort(job, check);
  }
  if (check.failed()) atomicOr(&shared.not_finite, 1);
  __syncthreads();
  if (Thread() == 0) job.state->not_finite = shared.not_finite;
}

}  // namespace

void HashWeights(Stream& stream, const HashWeightsParams& params, int count) {
  stream.Launch(
      "HashWeights", HashWeightsKernel,
      LaunchShape{.blocks = count, .threads = kHashThreads, .shared_bytes = sizeof(HashShared)},
      params);
}

}  // namespace lockstep::cuda
