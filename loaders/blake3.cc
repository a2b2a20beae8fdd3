// The names follow the BLAKE3 specification.

#include "loaders/blake3.h"

#include <algorithm>
#include <bit>

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little);

using ChainingValue = std::array<uint32_t, 8>;
using MessageWords = std::array<uint32_t, 16>;

constexpr size_t kBlake3BlockBytes = sizeof(MessageWords), kBlake3ChunkBytes = 1024;
constexpr uint32_t kChunkStart = 1, kChunkEnd = 2, kParentNode = 4, kRootNode = 8;
constexpr ChainingValue kIv = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                               0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};

ChainingValue CompressBlock(ChainingValue h, MessageWords m, uint64_t chunk, size_t length,
                            uint32_t flags) {
  std::array<uint32_t, 16> v{};
  std::copy_n(kIv.begin(), 4, std::ranges::copy(h, v.begin()).out);
  v[12] = static_cast<uint32_t>(chunk);
  v[13] = static_cast<uint32_t>(chunk >> 32);
  v[14] = static_cast<uint32_t>(length);
  v[15] = flags;
#pragma GCC unroll 7
  for (int round = 0; round < 7; ++round) {
    // The quarter-round G, down the four columns of v and then along its four diagonals.
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) {
      const auto in_row = [&](size_t row) -> uint32_t& {
        return v[4 * row + (i + i / 4 * row) % 4];
      };
      uint32_t &a = in_row(0), &b = in_row(1), &c = in_row(2), &d = in_row(3);
      d = std::rotr(d ^ (a += b + m[2 * i]), 16);
      b = std::rotr(b ^ (c += d), 12);
      d = std::rotr(d ^ (a += b + m[2 * i + 1]), 8);
      b = std::rotr(b ^ (c += d), 7);
    }
    m = {m[2], m[6],  m[3],  m[10], m[7], m[0],  m[4],  m[13],
         m[1], m[11], m[12], m[5],  m[9], m[14], m[15], m[8]};
  }
  for (size_t i = 0; i < h.size(); ++i) h[i] = v[i] ^ v[i + 8];
  return h;
}

ChainingValue HashChunk(std::span<const std::byte> bytes, uint64_t chunk, uint32_t root) {
  ChainingValue h = kIv;
  for (uint32_t flags = kChunkStart;; flags = 0) {
    const size_t length = std::min(bytes.size(), kBlake3BlockBytes);
    MessageWords m{};
    std::ranges::copy(bytes.first(length), std::as_writable_bytes(std::span(m)).begin());
    bytes = bytes.subspan(length);
    if (bytes.empty()) return CompressBlock(h, m, chunk, length, flags | kChunkEnd | root);
    h = CompressBlock(h, m, chunk, length, flags);
  }
}

ChainingValue HashSubtree(std::span<const std::byte> bytes, uint64_t first_chunk, uint32_t root) {
  if (bytes.size() <= kBlake3ChunkBytes) return HashChunk(bytes, first_chunk, root);
  const size_t left = std::bit_floor(bytes.size() - 1);
  const std::array children = {
      HashSubtree(bytes.first(left), first_chunk, 0),
      HashSubtree(bytes.subspan(left), first_chunk + left / kBlake3ChunkBytes, 0)};
  return CompressBlock(kIv, std::bit_cast<MessageWords>(children), 0, kBlake3BlockBytes,
                       kParentNode | root);
}

}  // namespace

std::array<uint8_t, 32> Blake3(std::span<const std::byte> bytes) {
  return std::bit_cast<std::array<uint8_t, 32>>(HashSubtree(bytes, 0, kRootNode));
}

}  // namespace lockstep
