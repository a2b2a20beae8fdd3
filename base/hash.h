// XXH3, which notices accidents and is no defence against forgery.
#pragma once

#include <xxhash.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/strings/escaping.h"

#if __has_include(<xxh_x86dispatch.h>) && defined(__x86_64__)
#include <xxh_x86dispatch.h>  // It points the names below at the widest vectors that the CPU has.
#endif

namespace lockstep {

inline uint64_t Checksum(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

inline std::string HexDigest(std::span<const unsigned char> digest) {
  return absl::BytesToHexString(std::string(digest.begin(), digest.end()));
}

// The 128-bit hash of everything that is added.
class Hasher {
 public:
  Hasher() { XXH3_128bits_reset(state_.get()); }

  void Add(std::span<const std::byte> bytes) {
    XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  }

  // Big-endian.
  std::array<unsigned char, 16> Digest() const {
    XXH128_canonical_t digest;
    XXH128_canonicalFromHash(&digest, XXH3_128bits_digest(state_.get()));
    return std::bit_cast<std::array<unsigned char, 16>>(digest);
  }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(),
                                                                  XXH3_freeState};
};

}  // namespace lockstep
