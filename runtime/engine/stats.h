// What the engine has done so far. A "sample" is one of a Generate request's n.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "kernels/backend.h"

namespace lockstep {

struct Histogram {
  // Bounds of 1, 2.5 and 5 times each power of ten, from 10^lowest up to 10^highest.
  Histogram(int lowest, int highest) {
    for (int power = lowest; power <= highest; ++power) {
      for (const double mantissa : {1.0, 2.5, 5.0}) {
        double scale = 1;
        for (int i = 0; i < std::abs(power); ++i) scale *= 10;
        bounds.push_back(power < 0 ? mantissa / scale : mantissa * scale);
      }
    }
    counts.resize(bounds.size() + 1);
  }

  void Observe(double value) {
    ++counts[std::ranges::lower_bound(bounds, value) - bounds.begin()];
    sum += value;
  }

  std::vector<double> bounds;    // inclusive
  std::vector<uint64_t> counts;  // of each bucket alone, and last of what lies above them all
  double sum = 0;
};

struct ExpertLoad {
  std::vector<int64_t> tokens;  // that each has computed: [MoE layers, experts]
  int64_t activations = 0;      // one for each step and each expert that it reads
};

struct EngineStats {
  int running = 0;  // sequences, as is the next
  int waiting = 0;
  int blocks = 0;
  int held_blocks = 0;
  int cached_blocks = 0;
  int64_t held_bytes = 0;  // in all cache groups
  int64_t preemptions = 0;
  int64_t evictions = 0;
  int64_t window_evictions = 0;
  int64_t state_evictions = 0;
  int64_t recomputed_tokens = 0;  // as in CacheUsage

  int64_t prompt_tokens = 0;  // of the sequences that have begun
  int64_t cached_tokens = 0;  // those of them that came from the cache
  int64_t generated_tokens = 0;
  int64_t drafts = 0;  // one for each step and each sample that has draft tokens in it
  int64_t draft_tokens = 0;
  int64_t accepted_tokens = 0;
  std::array<int64_t, 4> finished{};  // samples, by FinishReason
  int64_t failed_requests = 0;
  int64_t refused_requests = 0;  // by a full queue
  ExpertLoad experts;
  double scheduler_seconds = 0;  // spent on planning steps and on handing out their results
  KernelTimes kernels;           // of this rank, with --profile-kernels

  Histogram step_tokens{0, 4};
  // In seconds.
  Histogram queue_time{-3, 3};
  Histogram first_token{-3, 3};
  Histogram between_tokens{-3, 1};
  Histogram whole_sample{-2, 3};
};

}  // namespace lockstep
