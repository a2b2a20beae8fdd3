// The first and the last step of XXH3-128 for long inputs, after xxHash's specification.

#include "runtime/weights/device_digest.h"

#include <cstring>

#include "base/hash.h"
#include "base/status.h"

#define XXH_STATIC_LINKING_ONLY  // for the secret, which the shared library exports too
#include <xxhash.h>              // NOLINT(readability-duplicate-include)

namespace lockstep {
namespace {

using xxh3::kAccumulators;

constexpr size_t kSecretBytes = sizeof(xxh3::Keys::secret);
static_assert(kSecretBytes == XXH3_SECRET_DEFAULT_SIZE);

void ReadSecret(const xxh3::Keys& keys, size_t offset, uint64_t (&words)[kAccumulators]) {
  std::memcpy(words, reinterpret_cast<const char*>(keys.secret) + offset, sizeof(words));
}

xxh3::Keys DefaultKeys() {
  xxh3::Keys keys{.initial = {xxh3::kPrime32C, xxh3::kPrime64A, xxh3::kPrime64B, xxh3::kPrime64C,
                              xxh3::kPrime64D, xxh3::kPrime32B, xxh3::kPrime64E, xxh3::kPrime32A}};
  XXH3_generateSecret_fromSeed(keys.secret, 0);
  ReadSecret(keys, kSecretBytes - 71, keys.last_stripe);
  return keys;
}

uint64_t Merged(const xxh3::Keys& keys, const xxh3::State& state, uint64_t sum, size_t offset) {
  uint64_t key[kAccumulators];
  ReadSecret(keys, offset, key);
  for (int i = 0; i < kAccumulators; i += 2) {
    const __uint128_t product =
        static_cast<__uint128_t>(state.words[i] ^ key[i]) * (state.words[i + 1] ^ key[i + 1]);
    sum += static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }
  sum = (sum ^ (sum >> 37)) * 0x165667919e3779f9;
  return sum ^ (sum >> 32);
}

std::array<unsigned char, 16> Finished(const xxh3::Keys& keys, const xxh3::State& state,
                                       uint64_t bytes) {
  const XXH128_hash_t hash =
      bytes <= xxh3::kLongestShortInput
          ? XXH3_128bits(state.words, bytes)
          : XXH128_hash_t{Merged(keys, state, bytes * xxh3::kPrime64A, 11),
                          Merged(keys, state, ~(bytes * xxh3::kPrime64B), kSecretBytes - 75)};
  XXH128_canonical_t digest;
  XXH128_canonicalFromHash(&digest, hash);
  return std::bit_cast<std::array<unsigned char, 16>>(digest);
}

}  // namespace

absl::StatusOr<std::vector<MatrixDigest>> DigestOnDevice(Device& device, WeightCopier& copier,
                                                         std::span<const StoredMatrix> matrices) {
  static const xxh3::Keys kKeys = DefaultKeys();
  std::vector<MatrixDigest> digests;
  if (matrices.empty()) return digests;
  std::vector<xxh3::State> states(matrices.size());
  copier.Accumulate(kKeys, matrices, states);
  LS_RETURN_IF_ERROR(device.Synchronize());
  for (size_t i = 0; i < states.size(); ++i) {
    digests.push_back(
        {Finished(kKeys, states[i], matrices[i].ServedBytes()), states[i].not_finite == 0});
  }
  return digests;
}

}  // namespace lockstep
