// One token's step of the gated delta rule, on a part of a head's state that stays in registers.
//
// Each column of a state goes its own way, and eight lanes share one. The lane at `residue` holds
// the keys that are `residue` modulo 8, which are the terms of four of a warp sum's 32 partial
// sums. So it takes the butterfly's first two steps by itself, and three shuffles take the rest.
#pragma once

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {

inline constexpr int kResidues = 8;
inline constexpr int kColumnGroups = kWarpSize / kResidues;  // of a warp: neighbouring lanes
inline constexpr int kPartials = kSumLanes / kResidues;      // of a lane
static_assert(kMaxStateDim == kSumLanes * kQuad, "a partial sum's terms fill one quad");

__device__ __forceinline__ int Residue() { return Lane() / kColumnGroups; }

// A head of q or k in shared memory. Quad l has the terms of partial sum l: channel l, l + 32, ...
struct StagedHead {
  Quad partials[kSumLanes];
};

// This lane's quad of a StagedHead, with zeros beyond the head.
template <typename T>
__device__ __forceinline__ Quad LoadHead(const Matrix& x, int token, int head, int key_dim) {
  const T* values = static_cast<const T*>(x.Address(token, head * key_dim));
  Quad terms;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    const int channel = i * kSumLanes + Lane();
    terms[i] = channel < key_dim ? ToFloat(values[channel]) : 0.0f;
  }
  return terms;
}

// These two take a whole warp.
__device__ __forceinline__ Quad NormalizedKey(Quad terms) {
  const float inverse = 1.0f / sqrtf(Butterfly(Dot(&terms, &terms, 1)) + kL2NormEpsilon);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) terms[i] *= inverse;
  return terms;
}

__device__ __forceinline__ Quad NormalizedQuery(const Quad& terms, int key_dim) {
  Quad query = NormalizedKey(terms);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) query[i] /= sqrtf(static_cast<float>(key_dim));
  return query;
}

// What a token brings to one value head, besides q, k and v.
struct alignas(16) Gates {
  float decay;
  float beta;
  int32_t store;  // a row of the states, or kNoRow
};

__device__ __forceinline__ Gates GatesOf(const DeltaRuleArgs& args, int token, int head) {
  return {DeltaDecay(args.a.Get(token, head), args.a_log[head], args.dt_bias[head]),
          RoundTo(args.b.dtype, Sigmoid(args.b.Get(token, head))),
          args.batch.stores != nullptr ? args.batch.stores[token] : kNoRow};
}

// A value for each of a lane's neighbouring columns, which one instruction loads or stores.
template <int kCols>
struct alignas(sizeof(float) * kCols) Columns {
  float values[kCols];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

// The last three steps of a warp sum, and its addition to +0.
template <int kCols>
__device__ __forceinline__ Columns<kCols> SumOverResidues(Columns<kCols> sums) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance >= kColumnGroups; distance /= 2) {
#pragma unroll
    for (int c = 0; c < kCols; ++c) sums[c] += __shfl_xor_sync(kAllLanes, sums[c], distance);
  }
#pragma unroll
  for (int c = 0; c < kCols; ++c) sums[c] += 0.0f;
  return sums;
}

// A lane's part of a head's state: its keys of kCols columns from `col` on.
template <int kCols>
class StatePart {
 public:
  using Row = Columns<kCols>;

  __device__ __forceinline__ StatePart(const DeltaRuleArgs& args, int key_dim, int head, int col)
      : key_dim_(key_dim),
        value_dim_(args.value_dim()),
        first_((head * key_dim + Residue()) * value_dim_ + col) {}

  // kNoRow gives zeros.
  __device__ __forceinline__ void Load(const Matrix& states, int row) {
    ForEachKey([&](int partial, int term) {
      rows_[partial][term] = row != kNoRow ? *At(states, row, partial, term) : Row{};
    });
  }

  __device__ __forceinline__ void Store(const Matrix& states, int row) {
    ForEachKey(
        [&](int partial, int term) { *At(states, row, partial, term) = rows_[partial][term]; });
  }

  // All 32 lanes call this together.
  __device__ __forceinline__ void Update(const StagedHead& k, const Row& v, const Gates& gates) {
    const Terms key = TermsOf(k);
    ForEachKey([&](int partial, int term) {
#pragma unroll
      for (int c = 0; c < kCols; ++c) rows_[partial][term][c] *= gates.decay;
    });
    Row error = SumOverResidues(Read(key));
#pragma unroll
    for (int c = 0; c < kCols; ++c) error[c] = (v[c] - error[c]) * gates.beta;
    ForEachKey([&](int partial, int term) {
      Row& row = rows_[partial][term];
#pragma unroll
      for (int c = 0; c < kCols; ++c) row[c] = fmaf(key.partials[partial][term], error[c], row[c]);
    });
  }

  // This lane's share of S^T q, which is yet to be summed over the residues.
  __device__ __forceinline__ Row Read(const StagedHead& q) { return Read(TermsOf(q)); }

 private:
  struct Terms {
    Quad partials[kPartials];
  };

  static __device__ __forceinline__ Terms TermsOf(const StagedHead& head) {
    Terms terms;
#pragma unroll
    for (int i = 0; i < kPartials; ++i) {
      terms.partials[i] = head.partials[i * kResidues + Residue()];
    }
    return terms;
  }

  // Less the lane's residue.
  static constexpr __device__ __forceinline__ int KeyOf(int partial, int term) {
    return term * kSumLanes + partial * kResidues;
  }

  // A partial sum's terms come in ascending order.
  template <typename Visit>
  __device__ __forceinline__ void ForEachKey(Visit visit) const {
#pragma unroll
    for (int term = 0; term < kQuad; ++term) {
#pragma unroll
      for (int partial = 0; partial < kPartials; ++partial) {
        if (KeyOf(partial, term) < key_dim_) visit(partial, term);
      }
    }
  }

  __device__ __forceinline__ Row* At(const Matrix& states, int row, int partial, int term) const {
    float* state = static_cast<float*>(states.data) + row * states.stride + first_;
    return reinterpret_cast<Row*>(state + KeyOf(partial, term) * value_dim_);
  }

  __device__ __forceinline__ Row Read(const Terms& by) {
    Row sums[kPartials] = {};
    ForEachKey([&](int partial, int term) {
#pragma unroll
      for (int c = 0; c < kCols; ++c) {
        sums[partial][c] =
            fmaf(rows_[partial][term][c], by.partials[partial][term], sums[partial][c]);
      }
    });
    Row sum;
#pragma unroll
    for (int c = 0; c < kCols; ++c) sum[c] = (sums[0][c] + sums[2][c]) + (sums[1][c] + sums[3][c]);
    return sum;
  }

  const int key_dim_;
  const int value_dim_;
  const int first_;  // of its elements in a row of the states
  Row rows_[kPartials][kQuad] = {};
};

}  // namespace lockstep::cuda
