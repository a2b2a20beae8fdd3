// A rank gets the rows that it needs, in pieces. A slot's scales come with its first. The end may
// come after any piece.

#include "runtime/weights/relay.h"

#include "runtime/weights/load.h"

namespace lockstep {
namespace {

constexpr int kEnd = -1;

}  // namespace

absl::Status LoadAndRelay(Group& group, const TensorSource& source, const LoadPlan& plan,
                          WeightStore& store) {
  std::vector<const LoadPlan::Read*> begun(group.size());
  const Relay relay = [&](const LoadPlan::Read& read, std::span<const float> scales, int64_t offset,
                          std::span<const std::byte> bytes) {
    const int64_t row_bytes = store.table().slots[read.slot].RowBytes(read.values.type);
    for (int rank = 1; rank < group.size(); ++rank) {
      for (const Shard& rows : store.RowsOf(read.slot, rank, read.values.type)) {
        const int64_t first = std::max(rows.first * row_bytes, offset) - offset;
        const int64_t end = std::min(rows.end() * row_bytes - offset, std::ssize(bytes));
        if (first >= end) continue;
        const size_t new_scales = std::exchange(begun[rank], &read) != &read ? scales.size() : 0;
        group.Send(rank, read.slot, read.values.type,
                   std::vector(scales.data(), scales.data() + new_scales),
                   std::vector(bytes.data() + first, bytes.data() + end));
      }
    }
  };
  absl::Status status = Load(source, plan, store, [](int64_t, int64_t) {}, relay);
  group.Tell(kEnd, StoredType{}, std::vector<float>(), std::vector<std::byte>());
  return status;
}

absl::Status LoadRelayed(Group& group, WeightStore& store) {
  int slot = kEnd;
  StoredType type{};
  std::vector<std::byte> piece;
  std::vector<float> scales;
  size_t taken = 0;  // of the piece
  const auto next = [&] {
    taken = 0;
    return group.Receive(0, slot, type, scales, piece);
  };
  const auto bytes = [&](int64_t /*offset*/, std::span<std::byte> out) {
    while (!out.empty()) {
      if (taken == piece.size()) LS_RETURN_IF_ERROR(next());
      if (slot == kEnd) return absl::AbortedError("rank 0 gave the update up");
      const size_t count = std::min(out.size(), piece.size() - taken);
      std::copy_n(&piece[taken], count, out.begin());
      taken += count;
      out = out.subspan(count);
    }
    return absl::OkStatus();
  };
  while (true) {
    LS_RETURN_IF_ERROR(next());
    if (slot == kEnd) return absl::OkStatus();
    const std::vector<float> own_scales = std::exchange(scales, {});
    const bool whole = !store.table().slots[slot].is_split();
    absl::Status status = store.Write(slot, {type, own_scales, bytes}, /*digests=*/whole);
    if (status.ok()) continue;
    // Rank 0 sends the end whatever happens, and it must not be taken for the next command.
    while (slot != kEnd) LS_RETURN_IF_ERROR(next());
    return status;
  }
}

}  // namespace lockstep
