// A slot is written with the batch that brings its last byte. Whatever it needs from earlier
// batches is carried over in a second buffer: a tensor that is split between broadcasts, or the
// earlier of its codes and its scales.

#include "runtime/weights/broadcast_load.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "base/log.h"
#include "runtime/weights/load.h"

namespace lockstep {
namespace {

// Finds places in a buffer that does not exist yet, by first fit.
class CarryPlaces {
 public:
  int64_t Take(int64_t bytes) {
    bytes = Padded(bytes);
    const auto hole =
        std::ranges::find_if(holes_, [&](const auto& each) { return each.second >= bytes; });
    const auto [place, room] = *hole;
    holes_.erase(hole);
    if (room > bytes) holes_[place + bytes] = room - bytes;
    size_ = std::max(size_, place + bytes);
    return place;
  }

  void Release(int64_t place, int64_t bytes) {
    const auto hole = holes_.emplace(place, Padded(bytes)).first;
    JoinWithNext(hole);
    if (hole != holes_.begin()) JoinWithNext(std::prev(hole));
  }

  int64_t size() const { return size_; }

 private:
  using Holes = std::map<int64_t, int64_t>;  // their sizes, by place

  static int64_t Padded(int64_t bytes) { return (bytes + 15) / 16 * 16; }

  void JoinWithNext(Holes::iterator hole) {
    const auto next = std::next(hole);
    if (next == holes_.end() || next->first != hole->first + hole->second) return;
    hole->second += next->second;
    holes_.erase(next);
  }

  Holes holes_ = {{0, int64_t{1} << 62}};
  int64_t size_ = 0;
};

int64_t PositionOf(const LoadPlan::Range& range) { return range.place().second; }

class BroadcastLoad {
 public:
  BroadcastLoad(const BroadcastSource& source, const LoadPlan& plan, DeviceLoader& loader)
      : source_(source), loader_(loader), store_(loader.store()), batches_(source.batches()) {
    for (const LoadPlan::Read& read : plan.reads) {
      const int last = source.BatchOf(PositionOf(Later(read)) + Later(read).bytes - 1);
      batches_[last].reads.push_back(&read);
      if (!store_.Has(read.slot)) continue;
      Carry(read.values, last);
      if (read.quantized()) Carry(read.scales, last);
    }
    CarryPlaces places;
    for (const Batch& batch : batches_) {
      for (const LoadPlan::Range* range : batch.carried) {
        if (!places_.contains(range)) places_[range] = places.Take(range->bytes);
      }
      for (const LoadPlan::Range* range : batch.released) {
        places.Release(places_[range], range->bytes);
      }
    }
    carry_bytes_ = places.size();
  }

  int64_t carry_bytes() const { return carry_bytes_; }

  absl::Status Run(std::byte* carry) {
    carry_ = carry;
    for (int batch = 0; batch < source_.batches(); ++batch) {
      LS_RETURN_IF_ERROR(source_.Receive(batch));
      CarryOver(batch);
      LS_RETURN_IF_ERROR(Write(batches_[batch].reads));
    }
    return absl::OkStatus();
  }

 private:
  struct Batch {
    std::vector<const LoadPlan::Range*> carried;   // of which it brings some bytes
    std::vector<const LoadPlan::Read*> reads;      // that it completes
    std::vector<const LoadPlan::Range*> released;  // their carried ranges
  };

  static const LoadPlan::Range& Later(const LoadPlan::Read& read) {
    return read.quantized() ? read.later() : read.values;
  }

  void Carry(const LoadPlan::Range& range, int last) {
    const int first = source_.BatchOf(PositionOf(range));
    if (first == last) return;
    for (int batch = first; source_.BeginOf(batch) < PositionOf(range) + range.bytes; ++batch) {
      batches_[batch].carried.push_back(&range);
    }
    batches_[last].released.push_back(&range);
  }

  void CarryOver(int batch) {
    WeightCopies copies;
    for (const LoadPlan::Range* range : batches_[batch].carried) {
      const int64_t start = PositionOf(*range);
      const int64_t first = std::max(start, source_.BeginOf(batch));
      const int64_t end = std::min(start + range->bytes, source_.BeginOf(batch + 1));
      copies.bytes.push_back(
          {source_.AddressOf(first), carry_ + places_.at(range) + (first - start), end - first});
    }
    loader_.Copy(copies);
  }

  const std::byte* Find(const LoadPlan::Range& range) const {
    if (range.tensor == nullptr) return nullptr;
    const auto place = places_.find(&range);
    return place != places_.end() ? carry_ + place->second : source_.AddressOf(PositionOf(range));
  }

  ResidentRead Resident(const LoadPlan::Read& read) const {
    return {read, Find(read.values), Find(read.scales)};
  }

  bool Digests(const LoadPlan::Read& read) const {
    return loader_.Takes(read.slot) && store_.Hashes(read.slot);
  }

  absl::Status Write(std::span<const LoadPlan::Read* const> reads) {
    std::vector<ResidentRead> hashed;
    for (const LoadPlan::Read* read : reads) {
      if (Digests(*read)) hashed.push_back(Resident(*read));
    }
    LS_ASSIGN_OR_RETURN(const auto digests, loader_.Check(source_.tensors(), hashed));

    auto next = digests.begin();
    WeightCopies copies;
    for (const LoadPlan::Read* read : reads) {
      const auto digest = Digests(*read) ? std::optional(next++->digest) : std::nullopt;
      if (!loader_.Takes(read->slot)) {
        LS_RETURN_IF_ERROR(loader_.LoadOnHost(source_.tensors(), Resident(*read)));
      } else if (!read->repeats) {
        store_.Wrote(read->slot, digest);
        loader_.AddCopies(Resident(*read), copies);
      } else if (digest != store_.digest(read->slot)) {
        return DiffersFromTied(*read);
      }
    }
    loader_.Copy(copies);
    return absl::OkStatus();
  }

  const BroadcastSource& source_;
  DeviceLoader& loader_;
  WeightStore& store_;
  std::vector<Batch> batches_;
  std::map<const LoadPlan::Range*, int64_t> places_;  // of the carried ranges
  int64_t carry_bytes_ = 0;
  std::byte* carry_ = nullptr;
};

}  // namespace

absl::Status LoadBroadcast(BroadcastSource& source, const LoadPlan& plan, DeviceLoader& loader) {
  source.Widen(loader.window_bytes());
  BroadcastLoad load(source, plan, loader);
  const absl::StatusOr<Buffer> carry = loader.device().Allocate(load.carry_bytes());
  if (!carry.ok()) {
    LogWarning("this update goes through the host: %s", carry.status().message());
    return Load(source, plan, loader.store(), [](int64_t, int64_t) {});
  }
  LogSkipped(plan);
  return load.Run(static_cast<std::byte*>(carry->get()));
}

}  // namespace lockstep
