#include "kernels/cuda/staging.h"

#include <algorithm>
#include <cstring>

namespace lockstep::cuda {
namespace {

int PlaceOf(uint64_t segment) { return static_cast<int>(segment % Gpu::kEvents); }

}  // namespace

void Staging::Upload(void* device, const void* host, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const std::span<char> room = Take(bytes - done);
    std::memcpy(room.data(), static_cast<const char*>(host) + done, room.size());
    gpu_.CopyToDevice(static_cast<char*>(device) + done, room.data(), room.size());
    done += room.size();
  }
}

void Staging::Download(void* host, const void* device, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const std::span<char> room = Take(bytes - done);
    gpu_.CopyToHost(room.data(), static_cast<const char*>(device) + done, room.size());
    deliveries_[PlaceOf(current_)].push_back({static_cast<char*>(host) + done, room});
    done += room.size();
  }
}

uint64_t Staging::Mark() {
  gpu_.RecordEvent(PlaceOf(current_++));
  used_ = 0;
  if (current_ - oldest_ == Gpu::kEvents) Await(oldest_ + 1);
  return current_;
}

void Staging::Await(uint64_t mark) {
  for (; oldest_ < mark; ++oldest_) {
    gpu_.WaitForEvent(PlaceOf(oldest_));
    Deliver(oldest_);
  }
}

void Staging::DeliverAll() {
  // Oldest first, in case two downloads share a destination.
  for (; oldest_ < current_; ++oldest_) Deliver(oldest_);
  Deliver(current_);
  used_ = 0;
}

std::span<char> Staging::Take(size_t bytes) {
  if (used_ == kSegmentBytes) Mark();
  constexpr size_t kAlignment = 256;
  const std::span<char> room(pinned_ + PlaceOf(current_) * kSegmentBytes + used_,
                             std::min(bytes, kSegmentBytes - used_));
  used_ += (room.size() + kAlignment - 1) / kAlignment * kAlignment;
  return room;
}

void Staging::Deliver(uint64_t segment) {
  std::vector<Delivery>& deliveries = deliveries_[PlaceOf(segment)];
  for (const auto& [host, staged] : deliveries) std::memcpy(host, staged.data(), staged.size());
  deliveries.clear();
}

}  // namespace lockstep::cuda
