// How the ranks that serve one model divide its work.
#pragma once

#include <cstdint>

namespace lockstep {

// A run of a tensor's outputs, such as experts.
struct Shard {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
};

struct ParallelLayout {
  int dp = 1;  // Each of these ranks has its own requests and KV cache.
  int ep = 1;  // Each holds a run of every layer's experts. The runs differ by one at most.
  int rank = 0;

  Shard ExpertsOf(int some_rank, int experts) const {
    const auto first = [&](int of) { return static_cast<int>(int64_t{of} * experts / ep); };
    return {first(some_rank), first(some_rank + 1) - first(some_rank)};
  }
  int OwnerOf(int expert, int experts) const {
    return static_cast<int>((int64_t{expert + 1} * ep - 1) / experts);
  }
};

}  // namespace lockstep
