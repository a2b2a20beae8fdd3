#include "runtime/weights/weight_store.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/hash.h"
#include "runtime/weights/quantized_noise.h"
#include "runtime/weights/rearrange.h"

namespace lockstep {
namespace {

// A piece stays in the cache between reading, converting and packing.
constexpr int64_t kPieceBytes = 1 << 20;
// Whole panels of a packed layout are written fastest.
constexpr int kPieceRowMultiple = 64;

// It never shrinks, since growing again would fill it with zeros.
std::span<std::byte> Room(std::vector<std::byte>& buffer, int64_t bytes) {
  if (std::ssize(buffer) < bytes) buffer.resize(bytes);
  return std::span(buffer).first(bytes);
}

// The kernels trust these ids.
absl::Status CheckExpertIds(const Slot& slot, int first_row, const Matrix& ids, int experts) {
  for (int row = 0; row < ids.rows; ++row) {
    const std::span<const float> chosen(static_cast<float*>(ids.Address(row)), ids.cols);
    for (const float id : chosen) {
      if (id >= 0 && id < static_cast<float>(experts) && std::ranges::count(chosen, id) == 1) {
        continue;
      }
      return Invalid("%s: token %d has the experts [%s]; expected distinct ids below %d", slot.name,
                     first_row + row, absl::StrJoin(chosen, ", "), experts);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<WeightStore>> WeightStore::Make(Device& device, WeightPacker& packer,
                                                               ParallelLayout layout,
                                                               LayOut lay_out) {
  std::unique_ptr<WeightStore> store(new WeightStore(device, packer, layout, std::move(lay_out)));
  LS_RETURN_IF_ERROR(store->Restore());
  store->digests_.resize(store->table_.slots.size());
  return store;
}

std::vector<Shard> WeightStore::RowsOf(int slot, int rank) const {
  const Slot& home = table_.slots[slot];
  if (home.rank != Slot::kEveryRank && home.rank != rank) return {};
  if (!home.is_split()) return {{0, home.rows}};
  std::vector<Move> moves = MovesOf(home, rank % layout_.tp);
  std::ranges::sort(moves, {}, &Move::from);
  const int round = home.round();
  std::vector<Shard> rows;
  for (const Move& move : moves) {
    const int first = move.from / round * round;
    const int end = (move.Source(move.count - 1) / round + 1) * round;
    if (rows.empty() || rows.back().end() < first) rows.push_back({first, 0});
    rows.back().count = std::max(rows.back().count, end - rows.back().first);
  }
  return rows;
}

std::vector<Shard> WeightStore::RowsOf(int slot, int rank, StoredType type) const {
  std::vector<Shard> rows = RowsOf(slot, rank);
  const Slot& home = table_.slots[slot];
  if (!rows.empty() && home.IsTransposed(type)) rows = {{0, home.rows}};
  return rows;
}

bool WeightStore::Hashes(int slot) const {
  if (!table_.slots[slot].is_split()) return Has(slot);
  std::vector<int> sharers;
  for (int i = 0; i < layout_.tp; ++i) {
    const int rank = layout_.first_of_group() + i;
    if (layout_.HostOf(rank) == layout_.HostOf(layout_.rank) && !RowsOf(slot, rank).empty()) {
      sharers.push_back(rank);
    }
  }
  return !sharers.empty() && sharers[slot % sharers.size()] == layout_.rank;
}

std::vector<Shard> WeightStore::RowsToRead(int slot, bool whole) const {
  return whole ? std::vector<Shard>{{0, table_.slots[slot].rows}} : RowsOf(slot, layout_.rank);
}

absl::Status WeightStore::Write(int slot, const Input& input, bool digests) {
  LS_ASSIGN_OR_RETURN(digests_[slot], Absorb(slot, input, digests, /*store=*/Has(slot)));
  return absl::OkStatus();
}

void WeightStore::Wrote(int slot, std::optional<Digest> digest) {
  if (Has(slot) || digests_[slot]) ++changes_;
  digests_[slot] = digest;
}

void WeightStore::Fill(int slot, const UniformNoise& noise) {
  const Slot& home = table_.slots[slot];
  Hasher hasher;
  hasher.Add(std::as_bytes(std::span(&noise.seed, 1)));
  const bool quantized = home.is_expert && home.stored.enabled();
  if (quantized) hasher.Add(std::as_bytes(std::span(&home.stored.encoding, 1)));
  Wrote(slot, Has(slot) ? std::optional(hasher.Digest()) : std::nullopt);
  if (!Has(slot)) return;
  if (quantized) {
    const std::vector<float> scales = NoiseScales(noise, home.stored, home.scale_count());
    const Input input{StoredType::kU8, scales, [&](int64_t offset, std::span<std::byte> out) {
                        FillCodes(noise, home.stored.encoding, offset, out);
                        return absl::OkStatus();
                      }};
    return Absorb(slot, input, /*digests=*/false, /*store=*/true).IgnoreError();
  }
  if (home.role == Slot::Role::kMatrix) return FillMatrix(home, noise);
  std::vector<float> values(home.size());
  const Matrix rows = Matrix::Dense(values.data(), DType::kF32, home.rows, home.cols);
  noise.Fill(rows, 0);
  if (home.role == Slot::Role::kExpertIds) {
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>((noise.seed + i) % table_.experts);
    }
  }
  StoreArray(home, 0, rows);
}

// Each run, and each matrix of a slot that has several, takes a seed of its own.
void WeightStore::FillMatrix(const Slot& slot, const UniformNoise& noise) {
  const auto fill = [&](int seed, const Weight& weight, Shard rows) {
    slot.partition.ForEachKept(layout_.tp_rank(), rows, [&](Shard kept, int place) {
      packer_.FillWeight(weight, slot.group, place, kept.count,
                         noise.Part(seed, kept.first - rows.first));
    });
  };
  for (int seed = 0; const Slot::Run& run : slot.runs) {
    fill(++seed, slot.WeightOf(run), {run.first, slot.rows / slot.round() * run.length});
  }
  if (!slot.runs.empty()) return;
  if (slot.group_rows == 0) return fill(0, slot.weight, {slot.first_row, slot.rows});
  for (const Move& move : MovesOf(slot, layout_.tp_rank())) {
    const int seed = 1 + (move.from + (move.transposed ? slot.rows : 0)) / slot.group_rows;
    packer_.FillWeight(move.weight, move.group, 0, move.weight.rows, noise.Part(seed, 0));
  }
}

absl::Status WeightStore::Inspect(int slot, const Input& input, bool whole) {
  const Slot& home = table_.slots[slot];
  if (home.role == Slot::Role::kExpertIds) {
    return Absorb(slot, input, /*digests=*/false, /*store=*/false).status();
  }
  return Read(home, input, RowsToRead(slot, whole),
              [](int, int, std::byte*) { return absl::OkStatus(); });
}

absl::StatusOr<bool> WeightStore::Holds(int slot, const Input& input) {
  LS_ASSIGN_OR_RETURN(const auto digest, Absorb(slot, input, /*digests=*/true, /*store=*/false));
  return digest == digests_[slot];
}

absl::Status WeightStore::Read(const Slot& slot, const Input& input, std::span<const Shard> wanted,
                               const Take& take) {
  const int64_t row_bytes = slot.RowBytes(input.type);
  const int64_t widest = std::max<int64_t>(row_bytes, slot.cols * sizeof(Bf16));
  const int multiple =
      std::lcm(kPieceRowMultiple, slot.role == Slot::Role::kMatrix ? slot.round() : 1);
  const int piece_rows = slot.transposed.rows > 0
                             ? slot.group_rows
                             : std::max<int>(kPieceBytes / widest / multiple, 1) * multiple;
  // No row of a transposed slot is whole before its last piece.
  const bool at_once = slot.IsTransposed(input.type);
  const Shard all{0, slot.rows};
  const std::span<std::byte> room =
      Room(stored_, (at_once ? slot.rows : std::min(piece_rows, slot.rows)) * row_bytes);
  for (const Shard& run : at_once ? std::span(&all, 1) : wanted) {
    for (int first = run.first; first < run.end(); first += piece_rows) {
      const int rows = std::min(piece_rows, run.end() - first);
      const std::span<std::byte> piece =
          room.subspan(at_once ? first * row_bytes : 0, rows * row_bytes);
      LS_RETURN_IF_ERROR(input.read(first * row_bytes, piece));
      if (!at_once) LS_RETURN_IF_ERROR(take(first, rows, piece.data()));
    }
  }
  if (!at_once) return absl::OkStatus();
  std::byte* turned = Room(turned_, std::ssize(room)).data();
  Transpose(room.data(), slot.cols, slot.rows, SizeOf(input.type), turned);
  return take(0, slot.rows, turned);
}

Matrix WeightStore::Values(const Slot& slot, const Input& input, int first_row, int rows,
                           std::byte* bytes) {
  Matrix values = Matrix::Dense(bytes, slot.rounding, rows, slot.cols);
  if (input.type == (slot.rounding == DType::kBf16 ? StoredType::kBf16 : StoredType::kF32)) {
    return values;
  }
  values.data = Room(converted_, int64_t{rows} * slot.cols * SizeOf(slot.rounding)).data();
  if (HoldsCodes(input.type)) {
    Convert({slot.stored, first_row, reinterpret_cast<uint8_t*>(bytes), input.scales}, values);
  } else {
    Convert(input.type, bytes, values);
  }
  return values;
}

absl::StatusOr<std::optional<WeightStore::Digest>> WeightStore::Absorb(int index,
                                                                       const Input& input,
                                                                       bool digests, bool store) {
  const Slot& slot = table_.slots[index];
  Hasher hasher;
  bool begun = false;
  const auto take = [&](int first_row, int rows, std::byte* bytes) {
    // Even where only the codes are kept, the hash is that of the values.
    const Matrix values =
        digests || !slot.kept_quantized() ? Values(slot, input, first_row, rows, bytes) : Matrix();
    if (slot.role == Slot::Role::kExpertIds) {
      LS_RETURN_IF_ERROR(CheckExpertIds(slot, first_row, values, table_.experts));
    }
    if (digests) {
      hasher.Add(
          {static_cast<std::byte*>(values.data), static_cast<std::byte*>(values.Address(rows))});
    }
    if (!store) return absl::OkStatus();
    ++changes_;
    if (slot.kept_quantized()) {
      if (!std::exchange(begun, true)) StoreScales(slot, input.scales);
      StoreCodes(slot, first_row, rows, bytes);
    } else if (slot.role == Slot::Role::kMatrix) {
      StoreMatrix(slot, first_row, values);
    } else {
      StoreArray(slot, first_row, values);
    }
    return absl::OkStatus();
  };
  LS_RETURN_IF_ERROR(Read(slot, input, RowsToRead(index, digests), take));
  return digests ? std::optional(hasher.Digest()) : std::nullopt;
}

void WeightStore::StoreScales(const Slot& slot, std::span<const float> scales) {
  const size_t cols = slot.stored.ScaleCols(slot.cols);
  for (const Move& move : MovesOf(slot, layout_.tp_rank())) {
    std::vector<float> own;
    for (int row = 0; row < move.weight.quantization.ScaleRows(move.weight.rows); ++row) {
      std::ranges::copy(scales.subspan(move.ScaleSource(slot, row) * cols, cols),
                        std::back_inserter(own));
    }
    packer_.WriteScales(move.weight, move.group, own.data());
  }
}

void WeightStore::StoreCodes(const Slot& slot, int first_row, int rows, std::byte* codes) {
  for (const Move& move : MovesOf(slot, layout_.tp_rank(), {first_row, rows})) {
    const std::byte* own =
        Collect(move, codes, first_row, slot.stored.CodeBytes(slot.cols), dealt_);
    packer_.WriteCodes(move.weight, move.group, move.to, move.count,
                       reinterpret_cast<const uint8_t*>(own));
  }
}

void WeightStore::StoreArray(const Slot& slot, int first_row, const Matrix& rows) {
  words_.clear();
  for (int row = 0; row < rows.rows; ++row) {
    for (int col = 0; col < rows.cols; ++col) {
      const float value = slot.zero_centered ? 1.0f + rows.Get(row, col) : rows.Get(row, col);
      words_.push_back(slot.role == Slot::Role::kExpertIds ? static_cast<uint32_t>(value)
                                                           : BitsOf(value));
    }
  }
  const Shard units{first_row * slot.cols, rows.rows * slot.cols};
  auto* const bytes = reinterpret_cast<std::byte*>(words_.data());
  for (const Move& move : MovesOf(slot, layout_.tp_rank(), units)) {
    device_.Upload(static_cast<uint32_t*>(slot.array) + move.to,
                   Collect(move, bytes, units.first, sizeof(uint32_t), dealt_),
                   move.count * sizeof(uint32_t));
  }
}

void WeightStore::StoreMatrix(const Slot& slot, int first_row, const Matrix& rows) {
  const int element_bytes = SizeOf(rows.dtype);
  for (const Move& move : MovesOf(slot, layout_.tp_rank(), {first_row, rows.rows})) {
    std::byte* own = Collect(move, static_cast<std::byte*>(rows.data), first_row,
                             int64_t{rows.cols} * element_bytes, dealt_);
    Matrix host = Matrix::Dense(own, rows.dtype, move.count, rows.cols);
    if (move.transposed) {
      std::byte* turned = Room(turned_, int64_t{move.count} * rows.cols * element_bytes).data();
      Transpose(own, move.count, rows.cols, element_bytes, turned);
      host = Matrix::Dense(turned, rows.dtype, rows.cols, move.count);
    }
    packer_.WriteWeight(move.weight, move.group, move.to, host);
  }
}

absl::StatusOr<std::string> WeightStore::Hash(Group& group) const {
  LS_ASSIGN_OR_RETURN(const auto all, group.AllGather(digests_));
  std::map<std::string_view, const Digest*> by_name;
  for (int i = 0; i < table_.target_slots(); ++i) {
    const Slot& slot = table_.slots[i];
    const Digest*& digest = by_name[slot.canonical_name];
    for (int rank = 0, first = 0; rank < group.size(); ++rank) {
      const std::optional<Digest>& own = all[rank][i];
      if (!own) continue;
      if (digest == nullptr) std::tie(digest, first) = std::pair(&*own, rank);
      if (*own == *digest) continue;
      return Invalid("the ranks differ in their weights: rank %d has another %s than rank %d", rank,
                     slot.name, first);
    }
    if (digest == nullptr) return absl::InternalError("no rank has hashed " + slot.name);
  }
  Hasher hasher;
  for (const auto& [name, digest] : by_name) {
    hasher.Add(std::as_bytes(std::span(name)));
    hasher.Add(std::as_bytes(std::span(*digest)));
  }
  return HexDigest(hasher.Digest());
}

absl::Status WeightStore::Offload(Group& group) {
  if (memory_.data() == nullptr || !device_.Memory()) return group.Agree(absl::OkStatus());
  return KeepOnHost(group, 0);
}

absl::Status WeightStore::Discard(Group& group) {
  ++changes_;
  return KeepOnHost(group, table_.mtp ? table_.mtp->first_byte : size_);
}

absl::Status WeightStore::KeepOnHost(Group& group, size_t first) {
  const size_t bytes = size_ - first;
  std::unique_ptr<std::byte[]> room(new (std::nothrow) std::byte[bytes]);
  const std::string lack = absl::StrFormat("the host has no room for %d bytes of weights", bytes);
  LS_RETURN_IF_ERROR(group.Agree(room ? absl::OkStatus() : absl::ResourceExhaustedError(lack)));
  if (memory_.data() == nullptr) {
    std::copy_n(offloaded_.get() + (first - offloaded_from_), bytes, room.get());
  } else if (bytes > 0) {
    device_.Download(room.get(), static_cast<std::byte*>(memory_.data()) + first, bytes);
  }
  offloaded_ = std::move(room);
  offloaded_from_ = first;
  LS_RETURN_IF_ERROR(device_.Synchronize());
  memory_ = Arena();
  return absl::OkStatus();
}

absl::Status WeightStore::Restore() {
  if (memory_.data() != nullptr) return absl::OkStatus();
  LS_ASSIGN_OR_RETURN(memory_, Arena::Make(device_, "the weights",
                                           [&](Arena& arena) { table_ = lay_out_(arena); }));
  size_ = memory_.size();
  if (offloaded_ != nullptr && offloaded_from_ < size_) {
    device_.Upload(static_cast<std::byte*>(memory_.data()) + offloaded_from_, offloaded_.get(),
                   size_ - offloaded_from_);
  }
  offloaded_.reset();
  return absl::OkStatus();
}

}  // namespace lockstep
