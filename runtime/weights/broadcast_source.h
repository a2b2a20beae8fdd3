// The tensors of an update that a trainer broadcasts over NCCL.
#pragma once

#include <memory>
#include <vector>

#include "kernels/collectives.h"
#include "kernels/device.h"
#include "loaders/tensor_source.h"

namespace lockstep {

// Which bytes share a broadcast. Broadcast in control.proto defines the layouts.
struct Packing {
  static constexpr int64_t kAlignment = 16;  // of split tensors

  int64_t bytes = 0;  // 0: each tensor is one broadcast
  bool splits_tensors = false;
};

// It receives the broadcasts in batches, each of which overwrites the last in a window of device
// memory. A position is a tensor's `file_offset` plus an offset within it.
class BroadcastSource final : public TensorSource {
 public:
  struct Part {  // one broadcast
    int64_t begin = 0;
    int64_t bytes = 0;
    Element element = Element::kByte;
    int64_t place = 0;  // in the window
  };

  // The tensors' `file_offset`s give their order, and follow one another with no gaps. The window
  // holds the largest broadcast. The references must outlive the source.
  static absl::StatusOr<std::unique_ptr<BroadcastSource>> Open(Device& device, NcclGroup& trainer,
                                                               TensorMap tensors, Packing packing);

  const TensorMap& tensors() const override { return tensors_; }
  bool sequential() const override { return true; }
  absl::Status Read(const StoredTensor& tensor, int64_t offset,
                    std::span<std::byte> out) const override;
  // Receives whatever has not been read, so that the trainer's calls all return. It fails only if
  // the group is of no further use.
  absl::Status Finish() const override;

  // Makes the window so large, if that helps and there is memory. Nothing may have been received.
  void Widen(int64_t bytes);

  int batches() const { return static_cast<int>(first_parts_.size()); }
  int BatchOf(int64_t position) const;
  // The position at which a batch starts. For `batches()` it is past all tensors.
  int64_t BeginOf(int batch) const;
  // Receives the batches up to this one, and waits for each.
  absl::Status Receive(int batch) const;
  // Where the position is while its batch is the latest. A tensor's bytes in a batch are
  // contiguous.
  const std::byte* AddressOf(int64_t position) const;

 private:
  BroadcastSource(Device& device, NcclGroup& trainer, TensorMap tensors, std::vector<Part> parts)
      : device_(device),
        trainer_(trainer),
        tensors_(std::move(tensors)),
        parts_(std::move(parts)) {}

  absl::Status MakeWindow(int64_t bytes);

  Device& device_;
  NcclGroup& trainer_;
  const TensorMap tensors_;
  std::vector<Part> parts_;
  std::vector<size_t> first_parts_;  // of each batch
  Buffer window_;
  int64_t window_bytes_ = 0;
  mutable int received_ = 0;  // batches
};

}  // namespace lockstep
