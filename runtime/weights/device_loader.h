// Checks and writes slots whose bytes are in this rank's GPU memory already. It gives the weights,
// the digests and the refusals that Scan and Load would, and takes many slots in each launch.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/weights/device_digest.h"
#include "runtime/weights/load_plan.h"

namespace lockstep {

// A plan's read, and where its two ranges lie on the device.
struct ResidentRead {
  LoadPlan::Read read;
  const std::byte* values = nullptr;
  const std::byte* scales = nullptr;
};

// A slot as it is given.
struct GivenSlot {
  int slot = 0;
  StoredType type = StoredType::kBf16;
  StoredType scale_type = StoredType::kF32;

  static GivenSlot Of(const LoadPlan::Read& read) {
    return {read.slot, read.values.type, read.scales.type};
  }
};

class DeviceLoader {
 public:
  // The references must outlive it.
  DeviceLoader(Device& device, WeightCopier& copier, WeightStore& store)
      : device_(device), copier_(copier), store_(store) {}

  Device& device() const { return device_; }
  WeightStore& store() const { return store_; }
  // How much memory to borrow for bytes on their way in: 166 MB of an H100.
  int64_t window_bytes() const { return static_cast<int64_t>(device_.Memory()->total / 512); }

  // Expert ids are the host's to check. Of the methods below, only LoadOnHost takes them.
  bool Takes(int slot) const { return store_.table().slots[slot].role != Slot::Role::kExpertIds; }

  // These three wait for the device, and work on discarded weights too. `tensors` are the plan's.
  absl::StatusOr<std::vector<MatrixDigest>> Digest(std::span<const ResidentRead> reads);
  // Digest, which refuses NaN and infinity.
  absl::StatusOr<std::vector<MatrixDigest>> Check(const TensorMap& tensors,
                                                  std::span<const ResidentRead> reads);
  // Whether two runs of bytes are equal, or nothing if they are very short or of an odd length.
  std::optional<absl::StatusOr<bool>> Equal(const std::byte* one, const std::byte* other,
                                            int64_t bytes);

  // Adds the copies that write this rank's share of the slot. The caller tells the store.
  void AddCopies(const ResidentRead& resident, WeightCopies& copies) const;
  // The same for some of its rows, which `values` begin with. They are whole rounds and groups, or
  // all rows of an array or of transposed floats.
  void AddCopies(const GivenSlot& given, Shard rows, const std::byte* values,
                 const std::byte* scales, WeightCopies& copies) const;
  void Copy(const WeightCopies& copies) { copier_.Copy(copies); }

  absl::Status LoadOnHost(const TensorMap& tensors, const ResidentRead& resident);

 private:
  StoredMatrix MatrixOf(const GivenSlot& given, const std::byte* values,
                        const std::byte* scales) const;

  Device& device_;
  WeightCopier& copier_;
  WeightStore& store_;
};

}  // namespace lockstep
