// How the ranks that serve one model divide its work.
#pragma once

#include <algorithm>
#include <cstdint>

namespace lockstep {

// A run of a tensor's outputs, such as experts.
struct Shard {
  int first = 0;
  int count = 0;

  bool operator==(const Shard&) const = default;
  int end() const { return first + count; }
};

// One of `parts` runs that cover `size` outputs, and differ by one at most.
inline Shard EvenShard(int size, int part, int parts) {
  const auto first = [&](int of) { return static_cast<int>(int64_t{of} * size / parts); };
  return {first(part), first(part + 1) - first(part)};
}

// Each `tp` neighbouring ranks are a tensor-parallel group, which has its own requests.
struct ParallelLayout {
  int tp = 1;
  // 1, or all ranks. Each then holds a run of every layer's experts, whole.
  int ep = 1;
  int rank = 0;
  bool exchanges_experts = ep > 1;  // Even a single rank may, for testing.
  int hosts = 1;                    // with as many neighbouring ranks on each

  int size() const { return std::max(tp, ep); }
  int dp() const { return size() / tp; }  // the number of groups
  int tp_rank() const { return rank % tp; }
  int first_of_group() const { return rank - tp_rank(); }
  int HostOf(int some_rank) const { return some_rank / (size() / hosts); }

  Shard ExpertsOf(int some_rank, int experts) const {
    return EvenShard(experts, some_rank % ep, ep);
  }
  int OwnerOf(int expert, int experts) const {
    return static_cast<int>((int64_t{expert + 1} * ep - 1) / experts);
  }
};

}  // namespace lockstep
