// A tile of keys that lie anywhere, and the way to bring it into the cache.
#pragma once

#include <algorithm>

#include "kernels/cpu/context.h"
#include "kernels/numerics.h"

namespace lockstep::cpu {

struct KeyTile {
  // Becomes the tile of key `begin`, with the keys that are below `end`: perhaps none. If there are
  // any, find(*this) gives the addresses of those from `begin` on.
  template <typename Find>
  void Locate(int begin, int end, const Find& find) {
    unseen = begin % kKeyTile;
    first = begin - unseen;
    count = std::clamp(end - first, 0, kKeyTile);
    if (count == 0) return;
    find(*this);
    // A panel is filled up with a key that exists.
    std::fill_n(keys, unseen, keys[unseen]);
    std::fill_n(values, unseen, values[unseen]);
    std::fill(keys + count, keys + kKeyTile, keys[0]);
  }

  int first = 0;
  int count = 0;
  int unseen = 0;  // So many of its first keys lie before every window, and may not exist.
  const char* keys[kKeyTile];
  const char* values[kKeyTile];
};

// The hardware cannot foresee a KV block, and requesting a whole tile at once would stall. So the
// next tile is requested in small steps, between the parts of the work on this one.
class TilePrefetcher {
 public:
  // Leaves the values out, unless they lie `apart` from the keys.
  TilePrefetcher(const KeyTile& tile, bool apart, int row_bytes, int steps)
      : tile_(tile),
        rows_(apart ? 2 * tile.count : tile.count),
        row_bytes_(row_bytes),
        lines_per_step_(CeilDiv(rows_ * CeilDiv(row_bytes, kCacheLine), steps)) {}

  void Step() {
    for (int left = lines_per_step_; left > 0 && row_ < rows_;) {
      const char* row = row_ < tile_.count ? tile_.keys[row_] : tile_.values[row_ - tile_.count];
      for (; left > 0 && offset_ < row_bytes_; --left, offset_ += kCacheLine) {
        __builtin_prefetch(row + offset_, 0, 2);
      }
      if (offset_ < row_bytes_) return;
      offset_ = 0;
      ++row_;
    }
  }

 private:
  const KeyTile& tile_;
  int rows_;
  int row_bytes_;
  int lines_per_step_;
  int row_ = 0;  // counts the keys, then the values
  int offset_ = 0;
};

}  // namespace lockstep::cpu
