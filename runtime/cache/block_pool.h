// The blocks of one cache group: who holds them, and which tokens they are known to hold.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace lockstep {

// Names a run of tokens that starts at position 0 and ends at the edge of a block. Those below 2^63
// are the caller's, and each names an empty run: what follows one is never found under another.
using PrefixId = uint64_t;

// A block is free, held by sequences, or cached: held by none, and still findable by its tokens.
// Tokens are compared, never hashed, so a hit cannot be wrong.
class BlockPool {
 public:
  struct Hit {
    int32_t block = 0;
    PrefixId prefix = 0;  // of the run that ends with the block, if that is full
  };

  explicit BlockPool(int size) : size_(size) {}

  // Holds a free block, or else the one that has been cached the longest. One must be available.
  int32_t Take();
  void Hold(int32_t block);
  void Release(int32_t block);

  // A block that follows `parent` and starts with `tokens`.
  std::optional<Hit> Find(PrefixId parent, std::span<const int32_t> tokens) const;
  // Makes a held block findable, unless another has those tokens. Its holder may go on to append.
  PrefixId Publish(int32_t block, PrefixId parent, std::span<const int32_t> tokens);
  // That block will not be found again, and is free as soon as nothing holds it.
  void Withdraw(int32_t block);
  // Nothing that has been published will be found again.
  void Forget();

  int holders(int32_t block) const { return blocks_[block].holders; }
  int held() const { return static_cast<int>(blocks_.size() - free_.size()) - cached(); }
  int cached() const { return static_cast<int>(cached_.size()); }
  int available() const { return size_ - held(); }
  int64_t evictions() const { return evictions_; }

 private:
  using Key = std::pair<PrefixId, std::vector<int32_t>>;
  using KeyView = std::pair<PrefixId, std::span<const int32_t>>;
  struct KeyOrder {
    using is_transparent = void;
    bool operator()(const KeyView& a, const KeyView& b) const;
  };
  using Index = std::map<Key, int32_t, KeyOrder>;

  // The published blocks form a tree. Most have one child, which they point to, so that following a
  // long prompt searches nothing. Roots and further children are in `branches_`.
  struct Block {
    int holders = 0;
    std::list<int32_t>::iterator place;  // in cached_, if it is there
    bool published = false;
    uint32_t generation = 0;  // rises when it is unpublished
    PrefixId parent = 0;
    std::vector<int32_t> tokens;
    std::optional<int32_t> child;  // It may have been reused since.
    std::optional<Index::iterator> branch;
  };

  // No id is used twice, so what followed an evicted block can never be found after another.
  PrefixId IdOf(int32_t block) const;
  // Nothing for a caller's id, or for that of a block that has been unpublished.
  std::optional<int32_t> BlockOf(PrefixId id) const;
  std::optional<int32_t> ChildOf(PrefixId parent) const;
  void Unpublish(Block& block);

  const int size_;
  std::vector<Block> blocks_;  // those that have ever been used, so that the rest stay untouched
  std::vector<int32_t> free_;
  std::list<int32_t> cached_;  // the oldest first
  Index branches_;
  int64_t evictions_ = 0;
};

}  // namespace lockstep
