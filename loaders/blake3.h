// BLAKE3, which deltas may have as their checksum. Debian 12 has no C library of it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace lockstep {

// With no key, and of the default length.
std::array<uint8_t, 32> Blake3(std::span<const std::byte> bytes);

}  // namespace lockstep
