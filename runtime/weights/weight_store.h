#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "kernels/arena.h"
#include "kernels/weight_packer.h"
#include "runtime/parallel/group.h"
#include "runtime/weights/tensor_table.h"

namespace lockstep {

// Owns the only copy of a model's weights. Whatever changes one calls Write, Fill or Wrote.
class WeightStore {
 public:
  using Digest = std::array<unsigned char, 16>;

  // A slot's contents as they are given.
  struct Input {
    StoredType type = StoredType::kBf16;
    std::span<const float> scales;  // all of them, if the type holds codes
    // Fills `out` with its bytes from `offset` on.
    std::function<absl::Status(int64_t offset, std::span<std::byte> out)> read;
  };

  // Gives the model's tensors their homes in an arena, the same ones each time.
  using LayOut = std::function<TensorTable(Arena&)>;

  // The weights are undefined until every slot has been written. The references must outlive the
  // store.
  static absl::StatusOr<std::unique_ptr<WeightStore>> Make(Device& device, WeightPacker& packer,
                                                           ParallelLayout layout, LayOut lay_out);

  // It stays at its address.
  const TensorTable& table() const { return table_; }
  void* data() const { return memory_.data(); }  // of the arena; it moves in a Restore
  size_t bytes() const { return memory_.size(); }

  const ParallelLayout& layout() const { return layout_; }

  // The rows of the slot that a rank needs, ascending and in whole rounds.
  std::vector<Shard> RowsOf(int slot, int rank) const;
  // Those that Write reads there, of an input of that type. No part of a transposed one is enough.
  std::vector<Shard> RowsOf(int slot, int rank, StoredType type) const;
  bool Has(int slot) const { return !RowsOf(slot, layout_.rank).empty(); }
  // Whether this rank is to read the whole slot and digest it, where every rank can read it. The
  // ranks that share a split slot and a host take turns, and so different files are noticed.
  bool Hashes(int slot) const;

  // Rounds to the slot's type, to nearest even, and stores this rank's share in the device's
  // layout. A slot that is kept quantised takes codes alone. Unless it `digests`, it reads only
  // RowsOf.
  absl::Status Write(int slot, const Input& input, bool digests);
  // For a slot that has been written in some other way, or on other ranks alone. After an update,
  // some rank must have a digest of each slot, and none an older one.
  void Wrote(int slot, std::optional<Digest> digest);
  const std::optional<Digest>& digest(int slot) const { return digests_[slot]; }
  // The host never sees a matrix of noise, so the hash takes the seed in place of the values.
  void Fill(int slot, const UniformNoise& noise);
  // Reads the input as Write does, and refuses what Write would. It works on discarded weights too.
  absl::Status Inspect(int slot, const Input& input, bool whole);
  // Whether Write would change nothing. It requires a digest.
  absl::StatusOr<bool> Holds(int slot, const Input& input);
  // Rises whenever a weight may have changed, even in a Write that fails.
  int64_t changes() const { return changes_; }
  // Of the values as they are served, whatever their layout, and without an MTP head's.
  // docs/updates.md defines it. Every rank calls it, and it fails if two differ in a tensor that
  // both have digested.
  absl::StatusOr<std::string> Hash(Group& group) const;

  // These two give the device's memory back, if every rank's host has room for what they keep. The
  // first keeps all the weights. The second keeps only an MTP head's, which no update need bring.
  absl::Status Offload(Group& group);
  absl::Status Discard(Group& group);
  // Undoes either. Nothing may be written or run in between.
  absl::Status Restore();

 private:
  WeightStore(Device& device, WeightPacker& packer, ParallelLayout layout, LayOut lay_out)
      : device_(device), packer_(packer), layout_(layout), lay_out_(std::move(lay_out)) {}

  // Frees the device's memory, and keeps the bytes from `first` on in the host's.
  absl::Status KeepOnHost(Group& group, size_t first);
  std::vector<Shard> RowsToRead(int slot, bool whole) const;
  // Calls `take` with each piece of the `wanted` rows, as they are given.
  using Take = std::function<absl::Status(int first_row, int rows, std::byte* bytes)>;
  absl::Status Read(const Slot& slot, const Input& input, std::span<const Shard> wanted,
                    const Take& take);
  // Such a piece in the slot's type.
  Matrix Values(const Slot& slot, const Input& input, int first_row, int rows, std::byte* bytes);
  // The digest of the whole slot's values if it `digests`. It stores them too if `store` is set.
  absl::StatusOr<std::optional<Digest>> Absorb(int index, const Input& input, bool digests,
                                               bool store);
  void FillMatrix(const Slot& slot, const UniformNoise& noise);
  void StoreScales(const Slot& slot, std::span<const float> scales);
  void StoreCodes(const Slot& slot, int first_row, int rows, std::byte* codes);
  void StoreArray(const Slot& slot, int first_row, const Matrix& rows);
  void StoreMatrix(const Slot& slot, int first_row, const Matrix& rows);

  Device& device_;
  WeightPacker& packer_;
  const ParallelLayout layout_;
  const LayOut lay_out_;
  Arena memory_;
  std::unique_ptr<std::byte[]> offloaded_;  // the end of the arena, while that is away
  size_t offloaded_from_ = 0;
  size_t size_ = 0;  // of the arena, even then
  TensorTable table_;
  std::vector<std::optional<Digest>> digests_;  // by slot
  int64_t changes_ = 0;
  std::vector<std::byte> stored_, turned_, converted_, dealt_;
  std::vector<uint32_t> words_;
};

}  // namespace lockstep
