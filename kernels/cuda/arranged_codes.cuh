#pragma once

#include <cstdint>

#include "kernels/cuda/shared_tile.cuh"

namespace lockstep::cuda {

// From a checkpoint's order to that of quantized_layout.h.
//
// A chunk of codes is a word for each of the four lanes that share a weight's row. Word t holds the
// pairs from k = 2t, 2t + 8 and so on. The first pair is at the top of the two halves of the word,
// and each later one is a code further down.
template <int kBits>
__device__ __forceinline__ Chunk ArrangedCodes(Chunk plain) {
  Chunk arranged{};
#pragma unroll
  for (int k = 0; k < 128 / kBits; ++k) {
    const uint32_t code = plain.words[k * kBits / 32] >> (k * kBits % 32) & ((1u << kBits) - 1);
    arranged.words[k % 8 / 2] |= code << (16 * (k % 2 + 1) - kBits * (k / 8 + 1));
  }
  return arranged;
}

}  // namespace lockstep::cuda
