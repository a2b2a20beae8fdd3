// Both ends work out the same rounds. In each, a rank receives about one window and writes it.

#include "runtime/weights/device_relay.h"

#include <algorithm>

namespace lockstep {
namespace {

// Some rows of a slot, and all of its scales.
struct RelayedPiece {
  size_t index = 0;  // among the relayed slots
  Shard rows;
  int64_t first_byte = 0;  // of the slot's values
  size_t bytes = 0;
  size_t scale_bytes = 0;
  size_t place = 0;  // in the window
  size_t scale_place = 0;
};

struct RelayRound {
  std::vector<RelayedPiece> pieces;
  size_t bytes = 0;

  size_t Take(size_t more) { return std::exchange(bytes, bytes + (more + 15) / 16 * 16); }
};

std::vector<Shard> PiecesOf(const WeightStore& store, const GivenSlot& given, int rank,
                            int64_t window_bytes) {
  const Slot& slot = store.table().slots[given.slot];
  std::vector<Shard> needed = store.RowsOf(given.slot, rank, given.type);
  if (slot.role != Slot::Role::kMatrix || slot.IsTransposed(given.type)) return needed;
  const int multiple = slot.transposed.rows > 0 ? slot.group_rows : slot.round();
  const int64_t most =
      std::max<int64_t>(window_bytes / slot.RowBytes(given.type) / multiple, 1) * multiple;
  std::vector<Shard> pieces;
  for (const Shard& run : needed) {
    for (int first = run.first; first < run.end(); first = pieces.back().end()) {
      pieces.push_back({first, static_cast<int>(std::min<int64_t>(most, run.end() - first))});
    }
  }
  return pieces;
}

std::vector<RelayRound> RoundsOf(const WeightStore& store, std::span<const GivenSlot> slots,
                                 int rank, int64_t window_bytes) {
  std::vector<RelayRound> rounds;
  for (size_t index = 0; index < slots.size(); ++index) {
    const GivenSlot& given = slots[index];
    const Slot& slot = store.table().slots[given.slot];
    const int64_t row_bytes = slot.RowBytes(given.type);
    const size_t scale_bytes =
        HoldsCodes(given.type) ? slot.scale_count() * SizeOf(given.scale_type) : 0;
    for (const Shard& rows : PiecesOf(store, given, rank, window_bytes)) {
      const size_t bytes = rows.count * row_bytes;
      if (rounds.empty() ||
          std::cmp_greater(rounds.back().bytes + bytes + scale_bytes, window_bytes)) {
        rounds.emplace_back();
      }
      RelayRound& round = rounds.back();
      round.pieces.push_back({index, rows, rows.first * row_bytes, bytes, scale_bytes,
                              round.Take(bytes), round.Take(scale_bytes)});
    }
  }
  return rounds;
}

absl::StatusOr<bool> AllAreReady(Group& group, bool ready) {
  LS_ASSIGN_OR_RETURN(const std::vector<int> all, group.AllGather(int{ready}));
  return std::ranges::min(all) > 0;
}

// A GPU waits for its peers without a timeout of its own.
absl::Status RunRound(Group& group, Collectives& collectives, Device& device,
                      const std::function<void()>& queue) {
  LS_RETURN_IF_ERROR(group.Watched([&] {
    queue();
    return device.Synchronize();
  }));
  return collectives.Fault();
}

}  // namespace

absl::StatusOr<bool> RelayOnDevice(Group& group, Collectives* collectives,
                                   const DeviceLoader* loader,
                                   std::span<const ResidentRead> reads) {
  std::vector<GivenSlot> slots;
  for (const ResidentRead& resident : reads) slots.push_back(GivenSlot::Of(resident.read));
  const int64_t window_bytes = slots.empty() ? 0 : loader->window_bytes();
  group.Tell(slots, window_bytes);
  if (slots.empty()) return true;
  LS_ASSIGN_OR_RETURN(const bool ready, AllAreReady(group, true));
  if (!ready) return false;

  std::vector<std::vector<Transfer>> sends;  // by round
  for (int rank = 1; rank < group.size(); ++rank) {
    const std::vector<RelayRound> rounds = RoundsOf(loader->store(), slots, rank, window_bytes);
    sends.resize(std::max(sends.size(), rounds.size()));
    for (size_t round = 0; round < rounds.size(); ++round) {
      for (const RelayedPiece& piece : rounds[round].pieces) {
        const ResidentRead& from = reads[piece.index];
        sends[round].push_back(
            {rank, const_cast<std::byte*>(from.values) + piece.first_byte, piece.bytes});
        sends[round].push_back({rank, const_cast<std::byte*>(from.scales), piece.scale_bytes});
      }
    }
  }
  for (const std::vector<Transfer>& round : sends) {
    LS_RETURN_IF_ERROR(
        RunRound(group, *collectives, loader->device(), [&] { collectives->Exchange(round, {}); }));
  }
  return true;
}

absl::Status LoadRelayedOnDevice(Group& group, Collectives* collectives,
                                 const std::function<std::optional<DeviceLoader>()>& make_loader) {
  std::vector<GivenSlot> slots;
  int64_t window_bytes = 0;
  LS_RETURN_IF_ERROR(group.Receive(0, slots, window_bytes));
  if (slots.empty()) return absl::OkStatus();
  std::optional<DeviceLoader> loader = make_loader();
  if (!loader) return AllAreReady(group, false).status();

  const std::vector<RelayRound> rounds =
      RoundsOf(loader->store(), slots, group.rank(), window_bytes);
  size_t largest = 0;
  for (const RelayRound& round : rounds) largest = std::max(largest, round.bytes);
  const absl::StatusOr<Buffer> window = loader->device().Allocate(largest);
  LS_ASSIGN_OR_RETURN(const bool ready, AllAreReady(group, window.ok()));
  if (!ready) return absl::OkStatus();

  for (const GivenSlot& given : slots) loader->store().Wrote(given.slot, std::nullopt);
  auto* const start = static_cast<std::byte*>(window->get());
  for (const RelayRound& round : rounds) {
    std::vector<Transfer> receives;
    WeightCopies copies;
    for (const RelayedPiece& piece : round.pieces) {
      receives.push_back({0, start + piece.place, piece.bytes});
      receives.push_back({0, start + piece.scale_place, piece.scale_bytes});
      loader->AddCopies(slots[piece.index], piece.rows, start + piece.place,
                        start + piece.scale_place, copies);
    }
    LS_RETURN_IF_ERROR(RunRound(group, *collectives, loader->device(), [&] {
      collectives->Exchange({}, receives);
      loader->Copy(copies);
    }));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
