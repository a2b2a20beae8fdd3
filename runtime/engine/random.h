// All of a sample's randomness is a function of its seed and of absolute positions.
#pragma once

#include <cstdint>

namespace lockstep {

// The word that samples the token at `position`.
uint64_t RandomWord(uint64_t seed, int position);

// The seed of a request's sample `index`. The first has the request's own. The others come
// from it, so that requests with neighbouring seeds share no samples.
uint64_t SampleSeed(uint64_t request_seed, int index);

uint64_t FreshSeed();

}  // namespace lockstep
