// Slots travel in the pieces that WeightStore::Write asks for. The end may come after any piece.

#include "runtime/weights/relay.h"

#include "runtime/weights/load.h"

namespace lockstep {
namespace {

constexpr int kEnd = -1;

}  // namespace

absl::Status LoadAndRelay(Group& group, const TensorSource& source, const LoadPlan& plan,
                          WeightStore& store) {
  std::vector<std::byte> piece;
  std::vector<float> scales;
  const Relay relay = [&](const LoadPlan::Read& read, std::span<const float> own_scales,
                          std::span<const std::byte> bytes) {
    scales.assign(own_scales.begin(), own_scales.end());
    piece.assign(bytes.begin(), bytes.end());
    const int holder = store.table().slots[read.slot].rank;
    for (int rank = 1; rank < group.size(); ++rank) {
      if (holder == rank || holder == Slot::kEveryRank) {
        group.Send(rank, read.slot, read.values.type, scales, piece);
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
  const auto next = [&] { return group.Receive(0, slot, type, scales, piece); };
  const auto bytes = [&](int64_t offset, std::span<std::byte> out) {
    if (offset > 0) LS_RETURN_IF_ERROR(next());
    if (piece.size() != out.size()) return absl::AbortedError("rank 0 gave the update up");
    std::ranges::copy(piece, out.begin());
    return absl::OkStatus();
  };
  while (true) {
    LS_RETURN_IF_ERROR(next());
    if (slot == kEnd) return absl::OkStatus();
    const std::vector<float> own_scales = std::exchange(scales, {});
    absl::Status status = store.Write(slot, {type, own_scales, bytes});
    if (status.ok()) continue;
    // Rank 0 sends the end whatever happens, and it must not be taken for the next command.
    while (slot != kEnd) LS_RETURN_IF_ERROR(next());
    return status;
  }
}

}  // namespace lockstep
