#pragma once

#include <cstdint>

namespace lockstep {

// --speculative-config. None of it changes a result's bits.
struct SpeculationOptions {
  enum class Method : uint8_t { kNone, kNgram, kMtp };

  static constexpr int kMostTokens = 16;
  static constexpr int kLongestNgram = 64;

  Method method = Method::kNone;
  int tokens = 0;  // the most drafts that a step verifies for one sequence; 0 only with kNone
  // If false, a step verifies every draft that there is room for, whether or not that pays.
  bool adaptive = true;
  int shortest_ngram = 1;
  int longest_ngram = 8;
};

}  // namespace lockstep
