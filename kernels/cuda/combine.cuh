// A token's weighted sum of expert outputs.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {

struct alignas(8) Term {
  int row;
  float weight;
};

// The block puts the token's terms in ascending expert id. A barrier must follow.
__device__ __forceinline__ void SortTerms(const CombineArgs& args, int token, Term* terms) {
  const int64_t first_slot = int64_t{token} * args.top_k;
  const int32_t* ids = args.expert_ids + first_slot;
  // The first warp has a lane for each of 32 choices, and passes the ids round.
#pragma unroll 1
  for (int choice = Thread(); Warp() == 0 && choice - Lane() < args.top_k; choice += kWarpSize) {
    const int own = min(choice, args.top_k - 1);
    const Term term{args.slot_rows[first_slot + own], args.weights[first_slot + own]};
    const int id = ids[own];
    int place = 0;
#pragma unroll 1
    for (int first = 0; first < args.top_k; first += kWarpSize) {
      const int others = first + Lane() < args.top_k ? ids[first + Lane()] : INT32_MAX;
#pragma unroll 1
      for (int lane = 0; lane < min(kWarpSize, args.top_k - first); lane += 8) {
#pragma unroll
        for (int i = 0; i < 8; ++i) place += __shfl_sync(kAllLanes, others, lane + i) < id;
      }
    }
    if (choice < args.top_k) terms[place] = term;
  }
}

// It has no branch, so its loads are in flight together.
template <int kCount, typename T>
__device__ __forceinline__ void AddTerms(const T* column, int64_t stride, const Term* terms,
                                         Quad& sum) {
  Quad rows[kCount];
#pragma unroll
  for (int n = 0; n < kCount; ++n) rows[n] = LoadWholeQuad(column + terms[n].row * stride);
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) sum[i] = fmaf(terms[n].weight, rows[n][i], sum[i]);
  }
}

// Not yet rounded.
template <typename T>
__device__ __forceinline__ Quad SumTerms(const CombineArgs& args, const Term* terms, int col) {
  const T* column = static_cast<const T*>(args.rows.data) + col;
  const int64_t stride = args.rows.stride;
  const Term* end = terms + args.top_k;
  Quad sum{};
#pragma unroll 1
  for (; end - terms >= 8; terms += 8) AddTerms<8>(column, stride, terms, sum);
  if ((args.top_k & 4) != 0) AddTerms<4>(column, stride, terms, sum);
  if ((args.top_k & 2) != 0) AddTerms<2>(column, stride, terms + (args.top_k & 4), sum);
  if ((args.top_k & 1) != 0) AddTerms<1>(column, stride, end - 1, sum);
  return sum;
}

}  // namespace lockstep::cuda
