#include "runtime/weights/weight_store.h"

#include <algorithm>
#include <map>
#include <numeric>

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
                                                               int rank, LayOut lay_out) {
  std::unique_ptr<WeightStore> store(new WeightStore(device, packer, rank, std::move(lay_out)));
  LS_RETURN_IF_ERROR(store->Restore());
  store->digests_.resize(store->table_.slots.size());
  return store;
}

bool WeightStore::Has(int slot) const {
  const int rank = table_.slots[slot].rank;
  return rank == Slot::kEveryRank || rank == rank_;
}

absl::Status WeightStore::Write(int slot, const Input& input) {
  const Slot& home = table_.slots[slot];
  if (!Has(slot)) return Read(home, input, [](int, int, std::byte*) { return absl::OkStatus(); });
  LS_ASSIGN_OR_RETURN(digests_[slot], Absorb(home, input, /*store=*/true));
  return absl::OkStatus();
}

void WeightStore::Fill(int slot, const UniformNoise& noise) {
  const Slot& home = table_.slots[slot];
  Hasher hasher;
  hasher.Add(std::as_bytes(std::span(&noise.seed, 1)));
  const bool quantized = home.is_expert && home.stored.enabled();
  if (quantized) hasher.Add(std::as_bytes(std::span(&home.stored.encoding, 1)));
  digests_[slot] = hasher.Digest();
  if (!Has(slot)) return;
  if (quantized) return FillQuantized(home, noise);
  if (home.role == Slot::Role::kMatrix) {
    ++changes_;
    UniformNoise each = noise;
    for (const Slot::Run& run : home.runs) {
      each.seed += uint64_t{1} << 32;
      packer_.FillWeight(home.WeightOf(run), home.group, run.first,
                         home.rows / home.round() * run.length, each);
    }
    if (!home.runs.empty()) return;
    if (home.rows <= home.weight.rows) {
      return packer_.FillWeight(home.weight, home.group, home.first_row, home.rows, noise);
    }
    for (const Weight& weight : {home.weight, home.transposed}) {
      for (int group = 0; group < weight.groups && weight.rows > 0; ++group) {
        each.seed += uint64_t{1} << 32;
        packer_.FillWeight(weight, group, 0, weight.rows, each);
      }
    }
    return;
  }
  std::vector<float> values(home.size());
  const Matrix rows = Matrix::Dense(values.data(), DType::kF32, home.rows, home.cols);
  noise.Fill(rows, 0);
  if (home.role == Slot::Role::kExpertIds) {
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>((noise.seed + i) % table_.experts);
    }
  }
  Store(home, 0, rows);
}

void WeightStore::FillQuantized(const Slot& slot, const UniformNoise& noise) {
  const std::vector<float> scales = NoiseScales(noise, slot.stored, slot.scale_count());
  const Input input{StoredType::kU8, scales, [&](int64_t offset, std::span<std::byte> out) {
                      FillCodes(noise, slot.stored.encoding, offset, out);
                      return absl::OkStatus();
                    }};
  Read(slot, input, [&](int first_row, int rows, std::byte* codes) {
    if (slot.kept_quantized()) {
      StoreCodes(slot, input, first_row, rows, codes);
    } else {
      Store(slot, first_row, Values(slot, input, first_row, rows, codes));
    }
    return absl::OkStatus();
  }).IgnoreError();
}

absl::Status WeightStore::Inspect(int slot, const Input& input) {
  const Slot& home = table_.slots[slot];
  if (home.role == Slot::Role::kExpertIds) return Absorb(home, input, /*store=*/false).status();
  return Read(home, input, [](int, int, std::byte*) { return absl::OkStatus(); });
}

absl::StatusOr<bool> WeightStore::Holds(int slot, const Input& input) {
  LS_ASSIGN_OR_RETURN(const Digest digest, Absorb(table_.slots[slot], input, /*store=*/false));
  return digest == digests_[slot];
}

absl::Status WeightStore::Read(const Slot& slot, const Input& input, const Take& take) {
  const int64_t row_bytes = slot.RowBytes(input.type);
  const int64_t widest = std::max<int64_t>(row_bytes, slot.cols * sizeof(Bf16));
  const int multiple =
      std::lcm(kPieceRowMultiple, slot.role == Slot::Role::kMatrix ? slot.round() : 1);
  const int piece_rows = slot.transposed.rows > 0
                             ? slot.transposed.cols + slot.weight.rows
                             : std::max<int>(kPieceBytes / widest / multiple, 1) * multiple;
  // No row of a transposed slot is whole before its last piece.
  const bool at_once = slot.floats_are_transposed && !HoldsCodes(input.type);
  const std::span<std::byte> room =
      Room(stored_, (at_once ? slot.rows : std::min(piece_rows, slot.rows)) * row_bytes);
  for (int first = 0; first < slot.rows; first += piece_rows) {
    const int rows = std::min(piece_rows, slot.rows - first);
    const std::span<std::byte> piece =
        room.subspan(at_once ? first * row_bytes : 0, rows * row_bytes);
    LS_RETURN_IF_ERROR(input.read(first * row_bytes, piece));
    if (!at_once) LS_RETURN_IF_ERROR(take(first, rows, piece.data()));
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

absl::StatusOr<WeightStore::Digest> WeightStore::Absorb(const Slot& slot, const Input& input,
                                                        bool store) {
  Hasher hasher;
  const auto take = [&](int first_row, int rows, std::byte* bytes) {
    // Even where only the codes are kept, so that the hash is that of the values.
    const Matrix values = Values(slot, input, first_row, rows, bytes);
    if (slot.role == Slot::Role::kExpertIds) {
      LS_RETURN_IF_ERROR(CheckExpertIds(slot, first_row, values, table_.experts));
    }
    hasher.Add(
        {static_cast<std::byte*>(values.data), static_cast<std::byte*>(values.Address(rows))});
    if (store && slot.kept_quantized()) {
      StoreCodes(slot, input, first_row, rows, bytes);
    } else if (store) {
      Store(slot, first_row, values);
    }
    return absl::OkStatus();
  };
  LS_RETURN_IF_ERROR(Read(slot, input, take));
  return hasher.Digest();
}

void WeightStore::StoreCodes(const Slot& slot, const Input& input, int first_row, int rows,
                             std::byte* codes) {
  ++changes_;
  if (first_row == 0) {  // A slot with runs has a row of scales for each row.
    std::vector<float> scales(input.scales.begin(), input.scales.end());
    Deal(slot, 0, std::as_writable_bytes(std::span(scales)),
         slot.stored.ScaleCols(slot.cols) * int64_t{sizeof(float)}, dealt_, [&](const Dealt& to) {
           packer_.WriteScales(to.weight, slot.group, reinterpret_cast<const float*>(to.bytes));
         });
  }
  const int64_t row_bytes = slot.RowBytes(input.type);
  Deal(slot, first_row, {codes, codes + rows * row_bytes}, row_bytes, dealt_, [&](const Dealt& to) {
    packer_.WriteCodes(to.weight, slot.group, static_cast<int>(to.first), to.count,
                       reinterpret_cast<const uint8_t*>(to.bytes));
  });
}

void WeightStore::Store(const Slot& slot, int first_row, const Matrix& rows) {
  ++changes_;
  if (slot.role == Slot::Role::kMatrix) return StoreMatrix(slot, first_row, rows);
  words_.clear();
  for (int row = 0; row < rows.rows; ++row) {
    for (int col = 0; col < rows.cols; ++col) {
      const float value = slot.zero_centered ? 1.0f + rows.Get(row, col) : rows.Get(row, col);
      words_.push_back(slot.role == Slot::Role::kExpertIds ? static_cast<uint32_t>(value)
                                                           : BitsOf(value));
    }
  }
  Deal(slot, int64_t{first_row} * slot.cols, std::as_writable_bytes(std::span(words_)),
       sizeof(uint32_t), dealt_, [&](const Dealt& to) {
         device_.Upload(static_cast<uint32_t*>(slot.array) + to.first, to.bytes,
                        to.count * sizeof(uint32_t));
       });
}

void WeightStore::StoreMatrix(const Slot& slot, int first_row, const Matrix& rows) {
  const Weight& weight = slot.weight;
  if (const Weight& turned = slot.transposed; turned.rows > 0) {  // The rows are one group's.
    words_.resize(static_cast<size_t>(turned.rows) * turned.cols);
    const Matrix host = Matrix::Dense(words_.data(), rows.dtype, turned.rows, turned.cols);
    for (int i = 0; i < host.cols; ++i) {
      for (int j = 0; j < host.rows; ++j) host.Set(j, i, rows.Get(i, j));
    }
    packer_.WriteWeight(turned, first_row / rows.rows, 0, host);
    return packer_.WriteWeight(weight, first_row / rows.rows, 0, rows.Rows(host.cols, weight.rows));
  }
  const std::span bytes(static_cast<std::byte*>(rows.data),
                        static_cast<std::byte*>(rows.Address(rows.rows)));
  Deal(slot, first_row, bytes, int64_t{rows.cols} * SizeOf(rows.dtype), dealt_,
       [&](const Dealt& to) {
         const Matrix host = Matrix::Dense(to.bytes, rows.dtype, to.count, rows.cols);
         for (int done = 0; done < host.rows;) {
           const int row = static_cast<int>(to.first) + done;
           const int count = std::min(host.rows - done, weight.rows - row % weight.rows);
           packer_.WriteWeight(to.weight, slot.group + row / weight.rows, row % weight.rows,
                               host.Rows(done, count));
           done += count;
         }
       });
}

absl::StatusOr<std::string> WeightStore::Hash(Group& group) const {
  LS_ASSIGN_OR_RETURN(const auto all, group.AllGather(digests_));
  std::map<std::string_view, const Digest*> by_name;
  for (int i = 0; i < table_.target_slots(); ++i) {
    const Slot& slot = table_.slots[i];
    by_name[slot.canonical_name] = &all[std::max(slot.rank, 0)][i];
    for (int rank = 1; slot.rank == Slot::kEveryRank && rank < group.size(); ++rank) {
      if (all[rank][i] == all[0][i]) continue;
      return Invalid("the ranks differ in their weights: rank %d has another %s than rank 0", rank,
                     slot.name);
    }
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
