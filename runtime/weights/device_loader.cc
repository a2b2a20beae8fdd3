#include "runtime/weights/device_loader.h"

#include "runtime/weights/load.h"
#include "runtime/weights/rearrange.h"

namespace lockstep {
namespace {

// Brings one read's ranges to the host, piece by piece.
class ResidentSource final : public TensorSource {
 public:
  ResidentSource(Device& device, const TensorMap& tensors, const ResidentRead& resident)
      : device_(device), tensors_(tensors), resident_(resident) {}

  const TensorMap& tensors() const override { return tensors_; }

  absl::Status Read(const StoredTensor& tensor, int64_t offset,
                    std::span<std::byte> out) const override {
    const auto& [read, values, scales] = resident_;
    device_.Download(out.data(),
                     &tensor == read.values.tensor ? values + (offset - read.values.offset)
                                                   : scales + (offset - read.scales.offset),
                     out.size());
    return device_.Synchronize();
  }

 private:
  Device& device_;
  const TensorMap& tensors_;
  const ResidentRead& resident_;
};

void IgnoreProgress(int64_t /*done*/, int64_t /*total*/) {}

}  // namespace

StoredMatrix DeviceLoader::MatrixOf(const GivenSlot& given, const std::byte* values,
                                    const std::byte* scales) const {
  const Slot& slot = store_.table().slots[given.slot];
  return {.data = values,
          .type = given.type,
          .served = slot.rounding,
          .rows = slot.rows,
          .cols = slot.cols,
          .transposed = slot.IsTransposed(given.type),
          .scale_type = given.scale_type,
          .blocks = slot.stored,
          .scales = scales};
}

absl::StatusOr<std::vector<MatrixDigest>> DeviceLoader::Digest(
    std::span<const ResidentRead> reads) {
  std::vector<StoredMatrix> matrices;
  for (const auto& [read, values, scales] : reads) {
    matrices.push_back(MatrixOf(GivenSlot::Of(read), values, scales));
  }
  return DigestOnDevice(device_, copier_, matrices);
}

absl::StatusOr<std::vector<MatrixDigest>> DeviceLoader::Check(const TensorMap& tensors,
                                                              std::span<const ResidentRead> reads) {
  LS_ASSIGN_OR_RETURN(std::vector<MatrixDigest> digests, Digest(reads));
  for (size_t i = 0; i < reads.size(); ++i) {
    if (digests[i].finite) continue;
    // The host finds the element, and has the words for it.
    LoadPlan plan{.reads = {reads[i].read}};
    LS_RETURN_IF_ERROR(Scan(ResidentSource(device_, tensors, reads[i]), plan, store_,
                            /*will_relay=*/true, IgnoreProgress));
    return ChangedWhileRead(reads[i].read);
  }
  return digests;
}

// It hashes them as bf16, whatever they are.
std::optional<absl::StatusOr<bool>> DeviceLoader::Equal(const std::byte* one,
                                                        const std::byte* other, int64_t bytes) {
  if (one == other) return true;
  if (bytes % 2 != 0 || bytes <= xxh3::kLongestShortInput) return std::nullopt;
  const StoredMatrix both[] = {{.data = one, .rows = bytes / 2, .cols = 1},
                               {.data = other, .rows = bytes / 2, .cols = 1}};
  LS_ASSIGN_OR_RETURN(const auto digests, DigestOnDevice(device_, copier_, both));
  return digests[0] == digests[1];
}

void DeviceLoader::AddCopies(const ResidentRead& resident, WeightCopies& copies) const {
  const int slot = resident.read.slot;
  if (!store_.Has(slot)) return;
  AddCopies(GivenSlot::Of(resident.read), {0, store_.table().slots[slot].rows}, resident.values,
            resident.scales, copies);
}

void DeviceLoader::AddCopies(const GivenSlot& given, Shard rows, const std::byte* values,
                             const std::byte* scales, WeightCopies& copies) const {
  const Slot& slot = store_.table().slots[given.slot];
  StoredMatrix from = MatrixOf(given, values, scales);
  from.first_row = rows.first;
  const bool is_matrix = slot.role == Slot::Role::kMatrix;
  for (const Move& move :
       MovesOf(slot, store_.layout().tp_rank(), is_matrix ? rows : Shard{0, slot.units()})) {
    const StridedUnits units{move.from, move.count, move.length, move.stride};
    if (is_matrix) {
      copies.rows.push_back({from, units, move.weight, move.group, move.to, move.transposed});
    } else {
      copies.elements.push_back(
          {from, units, static_cast<float*>(slot.array) + move.to, slot.zero_centered});
    }
  }
}

absl::Status DeviceLoader::LoadOnHost(const TensorMap& tensors, const ResidentRead& resident) {
  return Load(ResidentSource(device_, tensors, resident), {.reads = {resident.read}}, store_,
              IgnoreProgress);
}

}  // namespace lockstep
