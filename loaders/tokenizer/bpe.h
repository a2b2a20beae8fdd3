// Byte-pair encoding of one piece of text.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "loaders/tokenizer/spec.h"

namespace lockstep {

// Immutable, and safe to use from any thread.
class Bpe {
 public:
  // Working memory, which one thread may reuse from piece to piece. It takes under 5 bytes for each
  // byte of the longest piece, as a request may be one unbroken word.
  class Scratch {
    friend class Bpe;

    // A symbol covers a run of cells, at first one each. Its first cell holds the rank of its merge
    // with the next symbol, or else kSettled and its id. The others have kInside, and the second
    // and the last of them hold the run's length. So the least cell is the merge to make next.
    static constexpr uint32_t kSettled = 1U << 30;
    static constexpr uint32_t kInside = 1U << 31;
    static constexpr size_t kBlockCells = 16;

    size_t Next(size_t first) const;
    size_t Previous(size_t first) const;
    void BuildTree();
    uint32_t LeastOfBlock(size_t block) const;
    void Set(size_t position, uint32_t cell);
    uint32_t least() const { return tree_[1]; }
    size_t FirstOfLeast() const;

    std::vector<uint32_t> cells_;
    std::vector<uint32_t> tree_;  // a tournament tree, whose leaves are the blocks' least cells
  };

  static absl::StatusOr<Bpe> Create(const BpeSpec& spec);

  // Appends the ids of `piece`, which is raw bytes and shorter than 2 GiB. Always takes the
  // earliest merge next, and of equal ones the leftmost. O(n log n).
  void Encode(std::string_view piece, Scratch& scratch, std::vector<int32_t>& ids) const;

 private:
  static constexpr int32_t kNone = -1;

  struct Merge {
    int32_t left_id;
    int32_t merged_id;
  };

  void ReadBytes(std::string_view piece, std::vector<uint32_t>& cells) const;
  int32_t IdOf(uint32_t cell) const;
  // The first cell of the symbol `id`, if the one after it starts at `next`.
  uint32_t CellOf(int32_t id, const Scratch& scratch, size_t next) const;

  std::array<int32_t, 256> byte_ids_{};
  int32_t unknown_id_ = kNone;  // for a byte with no id; without one the byte is dropped
  bool fuse_unknown_ = false;
  std::vector<Merge> merges_;  // by rank
  absl::flat_hash_map<std::pair<int32_t, int32_t>, uint32_t> ranks_;
  absl::flat_hash_map<std::string, int32_t> whole_pieces_;  // empty without ignore_merges
};

}  // namespace lockstep
