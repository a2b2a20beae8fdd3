// Dispatch by one block, for few tokens that chose among all of the experts.
//
// A token's experts are distinct, so a bit says whether a token chose an expert. A slot's place
// among its expert's rows is then the number of that expert's bits below its token.
#pragma once

#include <cstdint>

#include "kernels/cuda/warp.cuh"
#include "kernels/ops.h"

namespace lockstep::cuda {

inline constexpr int kWordBits = 32;

// The words of shared memory that it needs.
LS_HOST_DEVICE int DispatchWords(const DispatchArgs& args) {
  return (1 + CeilDiv(args.tokens, kWordBits)) * args.num_experts;
}

// Where a warp has a lane for every slot, each thread counts the slots before its own expert's.
__device__ __forceinline__ void DispatchByCounting(const DispatchArgs& args, int slots) {
  const int own = Lane() < slots ? args.expert_ids[Lane()] : args.num_experts;
#pragma unroll 1
  for (int first = 0; first < args.num_experts; first += Threads()) {
    const int expert = first + Thread();
    int offset = 0, row = 0;
#pragma unroll 1
    for (int batch = 0; batch < slots; batch += 8) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int slot = batch + i;
        const int id = __shfl_sync(kAllLanes, own, slot);
        offset += id < expert;
        row += id < own + (slot < Lane());
      }
    }
    if (expert < args.num_experts) args.offsets[expert] = offset;
    if (first == 0 && Thread() < slots) {
      args.sources[row] = Thread() / args.top_k;
      args.slot_rows[Thread()] = row;
    }
  }
  if (Thread() == 0) args.offsets[args.num_experts] = slots;
}

__device__ __forceinline__ void DispatchByBlock(const DispatchArgs& args, uint32_t* shared) {
  const int experts = args.num_experts;
  const int slots = args.tokens * args.top_k;
  if (slots <= kWarpSize) return DispatchByCounting(args, slots);
  uint32_t* first_rows = shared;
  uint32_t* chosen = shared + experts;  // [word of tokens][expert]
  const auto tokens_below = [&](int expert, int token) {
    int count = 0;
    for (int first = 0; first < token; first += kWordBits) {
      const uint32_t word = chosen[first / kWordBits * experts + expert];
      count += __popc(token - first < kWordBits ? word & ((1u << (token - first)) - 1) : word);
    }
    return count;
  };

  for (int word = Thread(); word < DispatchWords(args); word += Threads()) shared[word] = 0;
  __syncthreads();
#pragma unroll 4
  for (int slot = Thread(); slot < slots; slot += Threads()) {
    const int token = slot / args.top_k;
    atomicOr(&chosen[token / kWordBits * experts + args.expert_ids[slot]], 1u << token % kWordBits);
  }
  __syncthreads();

  for (int first = 0, row = 0; Warp() == 0 && first < experts; first += kWarpSize) {
    const int expert = first + Lane();
    const int count = expert < experts ? tokens_below(expert, args.tokens) : 0;
    const int end = row + InclusiveSum(count);
    if (expert < experts) first_rows[expert] = args.offsets[expert] = end - count;
    row = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
  if (Thread() == 0) args.offsets[experts] = slots;
  __syncthreads();

  for (int slot = Thread(); slot < slots; slot += Threads()) {
    const int token = slot / args.top_k;
    const int expert = args.expert_ids[slot];
    const int row = static_cast<int>(first_rows[expert]) + tokens_below(expert, token);
    args.sources[row] = token;
    args.slot_rows[slot] = row;
  }
}

}  // namespace lockstep::cuda
