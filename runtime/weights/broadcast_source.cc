#include "runtime/weights/broadcast_source.h"

#include <algorithm>
#include <limits>

#include "base/status.h"

namespace lockstep {
namespace {

using Part = BroadcastSource::Part;

int64_t AlignedUp(int64_t bytes) {
  return (bytes + Packing::kAlignment - 1) / Packing::kAlignment * Packing::kAlignment;
}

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
  constexpr int64_t kMostParts = 1 << 20;
  std::vector<Part> parts;
  int64_t end = 0;
  for (StoredTensor* tensor : InOrder(tensors)) {
    tensor->file_offset = AlignedUp(end);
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

}  // namespace

absl::StatusOr<std::unique_ptr<BroadcastSource>> BroadcastSource::Open(Device& device,
                                                                       NcclGroup& trainer,
                                                                       TensorMap tensors,
                                                                       Packing packing) {
  LS_ASSIGN_OR_RETURN(std::vector<Part> parts, packing.splits_tensors
                                                   ? CutEvenly(tensors, packing.bytes)
                                                   : CutBetweenTensors(tensors, packing.bytes));
  const int64_t largest = parts.empty() ? 0 : std::ranges::max(parts, {}, &Part::bytes).bytes;
  std::unique_ptr<BroadcastSource> source(
      new BroadcastSource(device, trainer, std::move(tensors), std::move(parts)));
  LS_RETURN_IF_ERROR(WithContext(source->MakeWindow(largest), "the largest broadcast"));
  return source;
}

void BroadcastSource::Widen(int64_t bytes) {
  int64_t all = 0;
  for (const Part& part : parts_) all = AlignedUp(all) + part.bytes;
  bytes = std::min(bytes, all);
  if (bytes > window_bytes_) MakeWindow(bytes).IgnoreError();
}

// A part that ends within a tensor has an aligned size, so the next follows it without a gap.
absl::Status BroadcastSource::MakeWindow(int64_t bytes) {
  LS_ASSIGN_OR_RETURN(window_, device_.Allocate(bytes));
  window_bytes_ = bytes;
  first_parts_.clear();
  int64_t used = 0;
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (i == 0 || used + parts_[i].bytes > bytes ||
        i - first_parts_.back() == NcclGroup::kMostBroadcasts) {
      first_parts_.push_back(i);
      used = 0;
    }
    parts_[i].place = std::exchange(used, AlignedUp(used + parts_[i].bytes));
  }
  return absl::OkStatus();
}

int BroadcastSource::BatchOf(int64_t position) const {
  const auto after = std::ranges::upper_bound(first_parts_, position, {},
                                              [&](size_t part) { return parts_[part].begin; });
  return static_cast<int>(after - first_parts_.begin()) - 1;
}

int64_t BroadcastSource::BeginOf(int batch) const {
  return batch < batches() ? parts_[first_parts_[batch]].begin
                           : std::numeric_limits<int64_t>::max();
}

const std::byte* BroadcastSource::AddressOf(int64_t position) const {
  const Part& part = *std::prev(std::ranges::upper_bound(parts_, position, {}, &Part::begin));
  return static_cast<const std::byte*>(window_.get()) + part.place + (position - part.begin);
}

absl::Status BroadcastSource::Receive(int batch) const {
  for (; received_ <= batch; ++received_) {
    const size_t end = received_ + 1 < batches() ? first_parts_[received_ + 1] : parts_.size();
    std::vector<BroadcastBuffer> buffers;
    for (size_t i = first_parts_[received_]; i < end; ++i) {
      buffers.push_back({static_cast<std::byte*>(window_.get()) + parts_[i].place,
                         static_cast<size_t>(parts_[i].bytes), parts_[i].element});
    }
    LS_RETURN_IF_ERROR(trainer_.BroadcastEach(buffers));
  }
  return absl::OkStatus();
}

absl::Status BroadcastSource::Read(const StoredTensor& tensor, int64_t offset,
                                   std::span<std::byte> out) const {
  for (int64_t position = tensor.file_offset + offset; !out.empty();) {
    const int batch = BatchOf(position);
    LS_RETURN_IF_ERROR(Receive(batch));
    const int64_t bytes = std::min(std::ssize(out), BeginOf(batch + 1) - position);
    device_.Download(out.data(), AddressOf(position), bytes);
    LS_RETURN_IF_ERROR(device_.Synchronize());
    out = out.subspan(bytes);
    position += bytes;
  }
  return absl::OkStatus();
}

absl::Status BroadcastSource::Finish() const { return Receive(batches() - 1); }

}  // namespace lockstep
