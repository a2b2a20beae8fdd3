#include "kernels/check/block_layout.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_format.h"

namespace lockstep::check {
namespace {

constexpr int kWholeSequence = 1 << 30;

int BlockSize(const BlockLayout& layout) {
  return layout.block_size > 0 ? layout.block_size : kWholeSequence;
}

// Also the number of all KV blocks, for one past the last sequence.
int FirstBlock(const BlockLayout& layout, int sequence) {
  int blocks = 0;
  for (int s = 0; s < sequence; ++s) {
    blocks += 1 + (layout.sequences[s].keys - 1) / BlockSize(layout);
  }
  return blocks;
}

// Where each KV block starts, in tokens, and then where the last ends.
std::vector<int32_t> BlockStarts(const BlockLayout& layout) {
  if (layout.block_size == 0) {
    std::vector<int32_t> starts = {3};
    for (const Sequence& sequence : layout.sequences) {
      starts.push_back(starts.back() + sequence.keys);
    }
    return starts;
  }
  const int blocks = FirstBlock(layout, static_cast<int>(layout.sequences.size()));
  std::vector<int32_t> starts(blocks + 1);
  for (int block = 0; block <= blocks; ++block) starts[block] = block * layout.block_size;
  for (int block = 1; block < blocks; ++block) {
    std::swap(starts[block], starts[Hash(80, block, 0) % (block + 1)]);
  }
  return starts;
}

}  // namespace

int BlockLayout::rows() const {
  int count = 0;
  for (const Sequence& sequence : sequences) count += sequence.queries;
  return count;
}

BlockLayout::Token BlockLayout::At(int row) const {
  int s = 0;
  for (; row >= sequences[s].queries; ++s) row -= sequences[s].queries;
  return {s, sequences[s].keys - sequences[s].queries + row};
}

std::string BlockLayout::Name() const {
  std::string name =
      block_size > 0 ? absl::StrFormat("KV blocks of %d,", block_size) : "contiguous,";
  if (max_length > 0) absl::StrAppendFormat(&name, " up to %d,", max_length);
  for (const auto& [queries, keys] : sequences) {
    absl::StrAppendFormat(&name, " %d:%d", queries, keys);
  }
  return name;
}

Places BlockLayout::PlacesOf(Rig& rig, RowRange rows) const {
  int length = std::max(max_length, 1);
  for (int i = 0; i < rows.count; ++i) length = std::max(length, At(rows.first + i).position + 1);
  return {
      .positions = rig.Array(rows, [&](int row) { return At(row).position; }),
      .first_blocks = rig.Array(rows, [&](int row) { return FirstBlock(*this, At(row).sequence); }),
      .block_size = BlockSize(*this),
      .max_length = length};
}

PagedRows BlockLayout::Cache(Rig& rig, RowRange rows, const Seen& seen, int ratio, int cols,
                             DType dtype, const Values& values) const {
  const int tokens_per_row = block_size > 0 ? std::gcd(block_size, ratio) : ratio;
  const std::vector<int32_t> starts = BlockStarts(*this);
  std::vector<int32_t> block_table(starts.size() - 1);
  for (int block = 0; block < std::ssize(block_table); ++block) {
    block_table[block] = block % 2 == 0 ? 1'000'000'000 : -1'000'000'000;
  }
  std::vector<int> held(starts.back() / tokens_per_row + 1, kNoRow);
  for (int row = rows.first; row < rows.first + rows.count; ++row) {
    const int sequence = At(row).sequence;
    const int first_block = FirstBlock(*this, sequence);
    for (const int entry : seen(row)) {
      const int last = (entry + 1) * ratio - 1;
      const int block = first_block + last / BlockSize(*this);
      block_table[block] = starts[block];
      held[(starts[block] + last % BlockSize(*this)) / tokens_per_row] = Entry(sequence, entry);
    }
  }
  const auto value = [&](int row, int col) {
    return held[row] == kNoRow ? NAN : values(held[row], col);
  };
  return {.rows = rig.Input({0, static_cast<int>(held.size())}, cols, dtype, value),
          .block_table = rig.Array(block_table),
          .ratio = ratio,
          .tokens_per_row = tokens_per_row};
}

std::vector<int> Interval(int first, int end) {
  std::vector<int> values;
  for (int i = std::max(first, 0); i < end; ++i) values.push_back(i);
  return values;
}

}  // namespace lockstep::check
