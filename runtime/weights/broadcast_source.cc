#include "runtime/weights/broadcast_source.h"

#include <algorithm>

#include "base/status.h"

namespace lockstep {
namespace {

struct Part {
  int64_t begin = 0;
  int64_t bytes = 0;
  Element element = Element::kByte;
};

Element ElementOf(const std::string& dtype) {
  return dtype == "BF16"  ? Element::kBf16
         : dtype == "F16" ? Element::kF16
         : dtype == "F32" ? Element::kF32
                          : Element::kByte;
}

std::vector<StoredTensor*> InOrder(TensorMap& tensors) {
  std::vector<StoredTensor*> ordered;
  for (auto& [name, tensor] : tensors) {
    if (tensor.bytes > 0) ordered.push_back(&tensor);
  }
  std::ranges::sort(ordered, {}, &StoredTensor::file_offset);
  return ordered;
}

std::vector<Part> CutBetweenTensors(TensorMap& tensors, int64_t packed_bytes) {
  std::vector<Part> parts;
  for (const StoredTensor* tensor : InOrder(tensors)) {
    if (parts.empty() || parts.back().bytes > packed_bytes) {
      parts.push_back({.begin = tensor->file_offset,
                       .element = packed_bytes == 0 ? ElementOf(tensor->dtype) : Element::kByte});
    }
    parts.back().bytes += tensor->bytes;
  }
  return parts;
}

// It moves each tensor to its aligned offset.
absl::StatusOr<std::vector<Part>> CutEvenly(TensorMap& tensors, int64_t packed_bytes) {
  constexpr int64_t kAlignment = Packing::kAlignment, kMostParts = 1 << 20;
  std::vector<Part> parts;
  int64_t end = 0;
  for (StoredTensor* tensor : InOrder(tensors)) {
    tensor->file_offset = (end + kAlignment - 1) / kAlignment * kAlignment;
    end = tensor->file_offset + tensor->bytes;
    const int64_t last = (end - 1) / packed_bytes;
    if (last >= kMostParts) {
      return Invalid("packed_bytes is %d, which makes over %d broadcasts", packed_bytes,
                     kMostParts);
    }
    parts.resize(last + 1);
    for (int64_t i = tensor->file_offset / packed_bytes; i <= last; ++i) {
      parts[i] = {i * packed_bytes, std::min(packed_bytes, end - i * packed_bytes)};
    }
  }
  return parts;
}

class BroadcastSource final : public TensorSource {
 public:
  BroadcastSource(Device& device, NcclGroup& trainer, TensorMap tensors, std::vector<Part> parts,
                  Buffer buffer)
      : device_(device),
        trainer_(trainer),
        tensors_(std::move(tensors)),
        parts_(std::move(parts)),
        buffer_(std::move(buffer)) {}

  const TensorMap& tensors() const override { return tensors_; }
  bool sequential() const override { return true; }

  // The bytes pass through the host, to be converted and hashed like any others.
  absl::Status Read(const StoredTensor& tensor, int64_t offset,
                    std::span<std::byte> out) const override {
    for (int64_t position = tensor.file_offset + offset; !out.empty();) {
      LS_RETURN_IF_ERROR(ReceiveUpTo(position));
      const Part& part = parts_[received_ - 1];
      const int64_t at = position - part.begin;
      const int64_t bytes = std::min(std::ssize(out), part.bytes - at);
      device_.Download(out.data(), static_cast<char*>(buffer_.get()) + at, bytes);
      LS_RETURN_IF_ERROR(device_.Synchronize());
      out = out.subspan(bytes);
      position += bytes;
    }
    return absl::OkStatus();
  }

  absl::Status Finish() const override { return ReceiveUpTo(std::numeric_limits<int64_t>::max()); }

 private:
  absl::Status ReceiveUpTo(int64_t position) const {
    for (; received_ < parts_.size() && parts_[received_].begin <= position; ++received_) {
      const Part& part = parts_[received_];
      LS_RETURN_IF_ERROR(trainer_.Broadcast(buffer_.get(), part.bytes, part.element));
    }
    return absl::OkStatus();
  }

  Device& device_;
  NcclGroup& trainer_;
  const TensorMap tensors_;
  const std::vector<Part> parts_;
  const Buffer buffer_;
  mutable size_t received_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<TensorSource>> OpenBroadcast(Device& device, NcclGroup& trainer,
                                                            TensorMap tensors, Packing packing) {
  LS_ASSIGN_OR_RETURN(std::vector<Part> parts, packing.splits_tensors
                                                   ? CutEvenly(tensors, packing.bytes)
                                                   : CutBetweenTensors(tensors, packing.bytes));
  const int64_t largest = parts.empty() ? 0 : std::ranges::max(parts, {}, &Part::bytes).bytes;
  absl::StatusOr<Buffer> buffer = device.Allocate(largest);
  LS_RETURN_IF_ERROR(WithContext(buffer.status(), "the largest broadcast"));
  return std::make_unique<BroadcastSource>(device, trainer, std::move(tensors), std::move(parts),
                                           *std::move(buffer));
}

}  // namespace lockstep
