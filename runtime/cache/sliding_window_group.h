// The window pool: blocks that a sequence needs only for its last few tokens.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "runtime/cache/block_pool.h"

namespace lockstep {

// A block that the window has left is freed. A cached prefix can be continued only where the window
// before its end has been kept, and that is in three places: at a sequence's two marks, and where
// it stopped. Such a block is found by the PrefixId of the main pool's block with the same tokens.
//
// With no blocks behind there is no window, and nothing here has any effect.
class WindowBlocks {
 public:
  // One sequence's share.
  struct Holding {
    std::vector<int32_t> blocks;  // in the places of its main blocks
    int first = 0;                // Those before have been given back.
    std::deque<PrefixId> full;    // of the blocks from `first` on, as far as they are full
    std::array<int, 2> marks{};   // in blocks
  };

  // A token reads its own block and `behind` more. The caller never asks for more than `size`.
  WindowBlocks(int size, int behind) : pool_(size), behind_(behind) {}

  bool exist() const { return behind_ > 0; }
  const BlockPool& pool() const { return pool_; }

  // The most of a prefix's blocks after which a sequence can go on.
  int Usable(std::span<const BlockPool::Hit> prefix) const;
  // Holds the window at the end of a usable prefix.
  void Begin(Holding& holding, std::span<const BlockPool::Hit> prefix, std::array<int, 2> marks);
  void Extend(Holding& holding, int blocks);
  // The next block is full, or will be in this step.
  void Fill(Holding& holding, PrefixId prefix);
  // Gives back what no token reads from block `current` on.
  void Slide(Holding& holding, int current);
  void End(Holding& holding);
  void Forget() { pool_.Forget(); }

 private:
  std::optional<BlockPool::Hit> Find(PrefixId prefix) const;
  void Keep(int32_t block, PrefixId prefix);

  BlockPool pool_;
  const int behind_;
};

}  // namespace lockstep
