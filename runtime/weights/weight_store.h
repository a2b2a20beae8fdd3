#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "kernels/arena.h"
#include "kernels/weight_packer.h"
#include "runtime/parallel/group.h"
#include "runtime/weights/tensor_table.h"

namespace lockstep {

// Owns the only copy of a model's weights. Write and Fill are the only ways in.
class WeightStore {
 public:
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
                                                           int rank, LayOut lay_out);

  // It stays at its address.
  const TensorTable& table() const { return table_; }
  void* data() const { return memory_.data(); }  // of the arena; it moves in a Restore
  size_t bytes() const { return memory_.size(); }

  // Whether the slot is on this rank. Write reads another and drops it.
  bool Has(int slot) const;

  // Rounds to the slot's type, to nearest even, and stores it in the device's layout. A slot
  // that is kept quantised takes codes alone.
  absl::Status Write(int slot, const Input& input);
  // The host never sees a matrix of noise, so the hash takes the seed in place of the values.
  void Fill(int slot, const UniformNoise& noise);
  // Reads the input as Write does, and refuses what Write would. It works on discarded weights too.
  absl::Status Inspect(int slot, const Input& input);
  // Whether Write would change nothing.
  absl::StatusOr<bool> Holds(int slot, const Input& input);
  // Rises whenever a weight may have changed, even in a Write that fails.
  int64_t changes() const { return changes_; }
  // Of the values as they are served, whatever their layout, and without an MTP head's.
  // docs/updates.md defines it. Every rank calls it, and it fails if two differ in a tensor that
  // both hold.
  absl::StatusOr<std::string> Hash(Group& group) const;

  // These two give the device's memory back, if every rank's host has room for what they keep. The
  // first keeps all the weights. The second keeps only an MTP head's, which no update need bring.
  absl::Status Offload(Group& group);
  absl::Status Discard(Group& group);
  // Undoes either. Nothing may be written or run in between.
  absl::Status Restore();

 private:
  using Digest = std::array<unsigned char, 16>;

  WeightStore(Device& device, WeightPacker& packer, int rank, LayOut lay_out)
      : device_(device), packer_(packer), rank_(rank), lay_out_(std::move(lay_out)) {}

  // Frees the device's memory, and keeps the bytes from `first` on in the host's.
  absl::Status KeepOnHost(Group& group, size_t first);
  // Calls `take` with each run of the slot's rows, as they are given.
  using Take = std::function<absl::Status(int first_row, int rows, std::byte* bytes)>;
  absl::Status Read(const Slot& slot, const Input& input, const Take& take);
  // Such a run in the slot's type.
  Matrix Values(const Slot& slot, const Input& input, int first_row, int rows, std::byte* bytes);
  // The digest of the slot's values, which it stores too if `store` is set.
  absl::StatusOr<Digest> Absorb(const Slot& slot, const Input& input, bool store);
  void FillQuantized(const Slot& slot, const UniformNoise& noise);
  void StoreCodes(const Slot& slot, const Input& input, int first_row, int rows, std::byte* codes);
  void Store(const Slot& slot, int first_row, const Matrix& rows);
  void StoreMatrix(const Slot& slot, int first_row, const Matrix& rows);

  Device& device_;
  WeightPacker& packer_;
  const int rank_;
  const LayOut lay_out_;
  Arena memory_;
  std::unique_ptr<std::byte[]> offloaded_;  // the end of the arena, while that is away
  size_t offloaded_from_ = 0;
  size_t size_ = 0;  // of the arena, even then
  TensorTable table_;
  std::vector<Digest> digests_;  // by slot
  int64_t changes_ = 0;
  std::vector<std::byte> stored_, turned_, converted_, dealt_;
  std::vector<uint32_t> words_;
};

}  // namespace lockstep
