#include "loaders/tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <span>

#include "base/status.h"
#include "loaders/tokenizer/byte_alphabet.h"

namespace lockstep {

absl::StatusOr<Bpe> Bpe::Create(const BpeSpec& spec) {
  Bpe bpe;
  bpe.byte_ids_.fill(kNone);
  bpe.fuse_unknown_ = spec.fuse_unknown;
  absl::flat_hash_map<std::string_view, int32_t> ids;
  ids.reserve(spec.vocabulary.size());
  for (const auto& [token, id] : spec.vocabulary) {
    ids.emplace(token, id);
    const std::optional<std::string> bytes = SpelledBytes(token);
    if (!bytes) continue;
    if (bytes->size() == 1) bpe.byte_ids_[static_cast<uint8_t>(bytes->front())] = id;
    if (spec.ignore_merges) bpe.whole_pieces_.emplace(*bytes, id);
  }
  const auto id_of = [&](std::string_view token) {
    const auto found = ids.find(token);
    return found == ids.end() ? kNone : found->second;
  };

  if (spec.unknown_token) {
    bpe.unknown_id_ = id_of(*spec.unknown_token);
    if (bpe.unknown_id_ == kNone && std::ranges::count(bpe.byte_ids_, kNone) > 0) {
      return Invalid("model.unk_token %s is not in model.vocab", Quoted(*spec.unknown_token));
    }
  }
  bpe.merges_.reserve(spec.merges.size());
  bpe.ranks_.reserve(spec.merges.size());
  for (const auto& [left, right] : spec.merges) {
    const std::string merged = left + right;
    for (const std::string* token : {&left, &right, &merged}) {
      if (id_of(*token) == kNone) {
        return Invalid("model.merges joins %s and %s, but %s is not in model.vocab", Quoted(left),
                       Quoted(right), Quoted(*token));
      }
    }
    // A repeated merge takes its last rank, as in `tokenizers`.
    bpe.ranks_[{id_of(left), id_of(right)}] = static_cast<uint32_t>(bpe.merges_.size());
    bpe.merges_.push_back({.left_id = id_of(left), .merged_id = id_of(merged)});
  }
  return bpe;
}

size_t Bpe::Scratch::Next(size_t first) const {
  const bool longer = first + 1 < cells_.size() && cells_[first + 1] >= kInside;
  return first + (longer ? cells_[first + 1] - kInside : 1);
}

size_t Bpe::Scratch::Previous(size_t first) const {
  return first - (cells_[first - 1] >= kInside ? cells_[first - 1] - kInside : 1);
}

void Bpe::Scratch::BuildTree() {
  const size_t blocks = (cells_.size() + kBlockCells - 1) / kBlockCells;
  const size_t leaves = std::bit_ceil(blocks);
  tree_.assign(2 * leaves, kInside);
  for (size_t block = 0; block < blocks; ++block) tree_[leaves + block] = LeastOfBlock(block);
  for (size_t node = leaves - 1; node > 0; --node) {
    tree_[node] = std::min(tree_[2 * node], tree_[2 * node + 1]);
  }
}

uint32_t Bpe::Scratch::LeastOfBlock(size_t block) const {
  const auto rest = std::span(cells_).subspan(block * kBlockCells);
  return std::ranges::min(rest.first(std::min(kBlockCells, rest.size())));
}

void Bpe::Scratch::Set(size_t position, uint32_t cell) {
  cells_[position] = cell;
  size_t node = tree_.size() / 2 + position / kBlockCells;
  tree_[node] = LeastOfBlock(position / kBlockCells);
  for (; node > 1; node /= 2) tree_[node / 2] = std::min(tree_[node], tree_[node ^ 1]);
}

size_t Bpe::Scratch::FirstOfLeast() const {
  const size_t leaves = tree_.size() / 2;
  size_t node = 1;
  while (node < leaves) node = 2 * node + (tree_[2 * node] == least() ? 0 : 1);
  size_t position = (node - leaves) * kBlockCells;
  while (cells_[position] != least()) ++position;
  return position;
}

void Bpe::ReadBytes(std::string_view piece, std::vector<uint32_t>& cells) const {
  cells.clear();
  cells.reserve(piece.size());
  bool after_unknown = false;
  for (const uint8_t byte : piece) {
    const bool unknown = byte_ids_[byte] == kNone;
    const bool fused = unknown && after_unknown && fuse_unknown_;
    const int32_t id = unknown ? unknown_id_ : byte_ids_[byte];
    after_unknown = unknown;
    if (id != kNone && !fused) cells.push_back(Scratch::kSettled + id);
  }
}

int32_t Bpe::IdOf(uint32_t cell) const {
  if (cell < Scratch::kSettled) return merges_[cell].left_id;
  return static_cast<int32_t>(cell - Scratch::kSettled);
}

uint32_t Bpe::CellOf(int32_t id, const Scratch& scratch, size_t next) const {
  if (next == scratch.cells_.size()) return Scratch::kSettled + id;
  const auto rank = ranks_.find({id, IdOf(scratch.cells_[next])});
  return rank == ranks_.end() ? Scratch::kSettled + id : rank->second;
}

void Bpe::Encode(std::string_view piece, Scratch& scratch, std::vector<int32_t>& ids) const {
  if (!whole_pieces_.empty()) {
    const auto whole = whole_pieces_.find(absl::string_view(piece.data(), piece.size()));
    if (whole != whole_pieces_.end()) {
      ids.push_back(whole->second);
      return;
    }
  }
  std::vector<uint32_t>& cells = scratch.cells_;
  ReadBytes(piece, cells);
  for (size_t i = 0; i < cells.size(); ++i) cells[i] = CellOf(IdOf(cells[i]), scratch, i + 1);
  scratch.BuildTree();

  while (scratch.least() < Scratch::kSettled) {
    const int32_t merged_id = merges_[scratch.least()].merged_id;
    const size_t left = scratch.FirstOfLeast();
    const size_t right = scratch.Next(left);
    const size_t end = scratch.Next(right);
    const uint32_t inside = Scratch::kInside + static_cast<uint32_t>(end - left);
    cells[left + 1] = cells[end - 1] = inside;
    scratch.Set(right, inside);
    scratch.Set(left, CellOf(merged_id, scratch, end));
    if (left == 0) continue;
    const size_t previous = scratch.Previous(left);
    scratch.Set(previous, CellOf(IdOf(cells[previous]), scratch, left));
  }
  for (size_t i = 0; i < cells.size(); i = scratch.Next(i)) ids.push_back(IdOf(cells[i]));
}

}  // namespace lockstep
