// The part of XXH3 that a device computes, in the terms of xxHash's specification: the accumulators
// of a long input. The host does the rest.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep::xxh3 {

inline constexpr int kAccumulators = 8;
inline constexpr int kStripeBytes = 64;
inline constexpr int kSecretWords = 24;
inline constexpr int kLongestShortInput = 240;

inline constexpr uint64_t kPrime32A = 0x9e3779b1;
inline constexpr uint64_t kPrime32B = 0x85ebca77;
inline constexpr uint64_t kPrime32C = 0xc2b2ae3d;
inline constexpr uint64_t kPrime64A = 0x9e3779b185ebca87;
inline constexpr uint64_t kPrime64B = 0xc2b2ae3d27d4eb4f;
inline constexpr uint64_t kPrime64C = 0x165667b19e3779f9;
inline constexpr uint64_t kPrime64D = 0x85ebca77c2b2ae63;
inline constexpr uint64_t kPrime64E = 0x27d4eb2f165667c5;

struct Keys {
  uint64_t initial[kAccumulators];
  uint64_t secret[kSecretWords];
  uint64_t last_stripe[kAccumulators];  // its part of the secret, which is not aligned there
};

// What a device has made of one matrix's served values.
struct State {
  // The accumulators after the last stripe. A short input has none, and is here itself.
  uint64_t words[kLongestShortInput / sizeof(uint64_t)];
  uint64_t not_finite;  // 1 if any value is NaN or infinite, and otherwise 0
};

}  // namespace lockstep::xxh3
