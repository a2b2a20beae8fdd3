#include "kernels/check/paging.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_format.h"

namespace lockstep::check {
namespace {

constexpr int kWholeSequence = 1 << 30;

int BlockSize(const Paging& paging) {
  return paging.block_size > 0 ? paging.block_size : kWholeSequence;
}

// Also the number of all pages, for one past the last sequence.
int FirstPage(const Paging& paging, int sequence) {
  int pages = 0;
  for (int s = 0; s < sequence; ++s)
    pages += 1 + (paging.sequences[s].keys - 1) / BlockSize(paging);
  return pages;
}

// Where each page starts, in tokens, and then where the last ends.
std::vector<int32_t> PageStarts(const Paging& paging) {
  if (paging.block_size == 0) {
    std::vector<int32_t> starts = {3};
    for (const Sequence& sequence : paging.sequences) {
      starts.push_back(starts.back() + sequence.keys);
    }
    return starts;
  }
  const int pages = FirstPage(paging, static_cast<int>(paging.sequences.size()));
  std::vector<int32_t> starts(pages + 1);
  for (int page = 0; page <= pages; ++page) starts[page] = page * paging.block_size;
  for (int page = 1; page < pages; ++page) {
    std::swap(starts[page], starts[Hash(80, page, 0) % (page + 1)]);
  }
  return starts;
}

}  // namespace

int Paging::rows() const {
  int count = 0;
  for (const Sequence& sequence : sequences) count += sequence.queries;
  return count;
}

Paging::Token Paging::At(int row) const {
  int s = 0;
  for (; row >= sequences[s].queries; ++s) row -= sequences[s].queries;
  return {s, sequences[s].keys - sequences[s].queries + row};
}

std::string Paging::Name() const {
  std::string name = block_size > 0 ? absl::StrFormat("pages of %d,", block_size) : "contiguous,";
  if (max_length > 0) absl::StrAppendFormat(&name, " up to %d,", max_length);
  for (const auto& [queries, keys] : sequences) {
    absl::StrAppendFormat(&name, " %d:%d", queries, keys);
  }
  return name;
}

Places Paging::PlacesOf(Rig& rig, RowRange rows) const {
  int length = std::max(max_length, 1);
  for (int i = 0; i < rows.count; ++i) length = std::max(length, At(rows.first + i).position + 1);
  return {
      .positions = rig.Array(rows, [&](int row) { return At(row).position; }),
      .first_blocks = rig.Array(rows, [&](int row) { return FirstPage(*this, At(row).sequence); }),
      .block_size = BlockSize(*this),
      .max_length = length};
}

PagedRows Paging::Cache(Rig& rig, RowRange rows, const Seen& seen, int ratio, int cols, DType dtype,
                        const Values& values) const {
  const int tokens_per_row = block_size > 0 ? std::gcd(block_size, ratio) : ratio;
  const std::vector<int32_t> starts = PageStarts(*this);
  std::vector<int32_t> block_table(starts.size() - 1);
  for (int page = 0; page < std::ssize(block_table); ++page) {
    block_table[page] = page % 2 == 0 ? 1'000'000'000 : -1'000'000'000;
  }
  std::vector<int> held(starts.back() / tokens_per_row + 1, kNoRow);
  for (int row = rows.first; row < rows.first + rows.count; ++row) {
    const int sequence = At(row).sequence;
    const int first_block = FirstPage(*this, sequence);
    for (const int entry : seen(row)) {
      const int last = (entry + 1) * ratio - 1;
      const int page = first_block + last / BlockSize(*this);
      block_table[page] = starts[page];
      held[(starts[page] + last % BlockSize(*this)) / tokens_per_row] = Entry(sequence, entry);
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
