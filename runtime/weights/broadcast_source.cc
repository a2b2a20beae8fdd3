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

std::vector<Part> Cut(const TensorMap& tensors, int64_t packed_bytes) {
  std::vector<Part> singles, parts;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.bytes > 0) {
      singles.push_back({tensor.file_offset, tensor.bytes, ElementOf(tensor.dtype)});
    }
  }
  std::ranges::sort(singles, {}, &Part::begin);
  if (packed_bytes == 0) return singles;
  for (const Part& single : singles) {
    if (parts.empty() || parts.back().bytes > packed_bytes) parts.push_back({single.begin});
    parts.back().bytes += single.bytes;
  }
  return parts;
}

class BroadcastSource final : public TensorSource {
 public:
  BroadcastSource(Device& device, NcclGroup& trainer, const TensorMap& tensors,
                  std::vector<Part> parts, Buffer buffer)
      : device_(device),
        trainer_(trainer),
        tensors_(tensors),
        parts_(std::move(parts)),
        buffer_(std::move(buffer)) {}

  const TensorMap& tensors() const override { return tensors_; }
  bool sequential() const override { return true; }

  // The bytes pass through the host, to be converted and hashed like any others.
  absl::Status Read(const StoredTensor& tensor, int64_t offset,
                    std::span<std::byte> out) const override {
    if (out.empty()) return absl::OkStatus();
    LS_RETURN_IF_ERROR(ReceiveUpTo(tensor.file_offset));
    const int64_t at = tensor.file_offset + offset - parts_[received_ - 1].begin;
    device_.Download(out.data(), static_cast<char*>(buffer_.get()) + at, out.size());
    return device_.Synchronize();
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
  const TensorMap& tensors_;
  const std::vector<Part> parts_;
  const Buffer buffer_;
  mutable size_t received_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<TensorSource>> OpenBroadcast(Device& device, NcclGroup& trainer,
                                                            const TensorMap& tensors,
                                                            int64_t packed_bytes) {
  std::vector<Part> parts = Cut(tensors, packed_bytes);
  const int64_t largest = parts.empty() ? 0 : std::ranges::max(parts, {}, &Part::bytes).bytes;
  absl::StatusOr<Buffer> buffer = device.Allocate(largest);
  LS_RETURN_IF_ERROR(WithContext(buffer.status(), "the largest broadcast"));
  return std::make_unique<BroadcastSource>(device, trainer, tensors, std::move(parts),
                                           *std::move(buffer));
}

}  // namespace lockstep
