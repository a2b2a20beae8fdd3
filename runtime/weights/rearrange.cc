#include "runtime/weights/rearrange.h"

#include <algorithm>
#include <cstring>

namespace lockstep {
namespace {

template <size_t kBytes>
void TransposeInTiles(const std::byte* from, int64_t rows, int64_t cols, std::byte* to) {
  constexpr int64_t kTile = 32;
  for (int64_t left = 0; left < cols; left += kTile) {
    for (int64_t top = 0; top < rows; top += kTile) {
      for (int64_t col = left; col < std::min(left + kTile, cols); ++col) {
        for (int64_t row = top; row < std::min(top + kTile, rows); ++row) {
          std::memcpy(to + (col * rows + row) * kBytes, from + (row * cols + col) * kBytes, kBytes);
        }
      }
    }
  }
}

// For a slot whose rows run on from one group into the next. A rank has whole groups.
void AddGroupMoves(const Slot& slot, Shard kept, int place, std::vector<Move>& moves) {
  for (int done = 0; done < kept.count;) {
    const int group = slot.group + (place + done) / slot.group_rows;
    const int row = (place + done) % slot.group_rows, turned = slot.transposed.cols;
    const bool transposed = row < turned;
    const int count = std::min(kept.count - done, (transposed ? turned : slot.group_rows) - row);
    moves.push_back({.from = kept.first + done,
                     .count = count,
                     .weight = transposed ? slot.transposed : slot.weight,
                     .group = group,
                     .to = transposed ? 0 : row - turned,
                     .transposed = transposed});
    done += count;
  }
}

// `kept` counts the units of this run alone, which begins `start` into each round. A rank's share
// may begin and end within a round.
void AddRunMoves(const Slot& slot, const Slot::Run& run, int start, Shard kept, int place,
                 std::vector<Move>& moves) {
  for (int done = 0; done < kept.count;) {
    const int unit = kept.first + done, offset = unit % run.length, left = kept.count - done;
    const int length = std::min(left, run.length - offset);
    const int count = length < run.length ? length : left / length * length;
    moves.push_back({.from = unit / run.length * slot.round() + start + offset,
                     .count = count,
                     .length = length,
                     .stride = slot.round(),
                     .weight = slot.WeightOf(run),
                     .group = slot.group,
                     .to = place + done});
    done += count;
  }
}

}  // namespace

std::vector<Move> MovesOf(const Slot& slot, int tp_rank, Shard units) {
  std::vector<Move> moves;
  if (slot.runs.empty()) {
    const auto add = [&](Shard kept, int place) {
      kept.first -= slot.first_row;
      if (slot.group_rows > 0) return AddGroupMoves(slot, kept, place, moves);
      moves.push_back({.from = kept.first,
                       .count = kept.count,
                       .weight = slot.weight,
                       .group = slot.group,
                       .to = place});
    };
    slot.partition.ForEachKept(tp_rank, {slot.first_row + units.first, units.count}, add);
  }
  const Shard rounds{units.first / slot.round(), units.count / slot.round()};
  int start = 0;
  for (const Slot::Run& run : slot.runs) {
    const auto add = [&](Shard kept, int place) {
      AddRunMoves(slot, run, start, {kept.first - run.first, kept.count}, place, moves);
    };
    slot.partition.ForEachKept(
        tp_rank, {run.first + rounds.first * run.length, rounds.count * run.length}, add);
    start += run.length;
  }
  return moves;
}

std::byte* Collect(const Move& move, std::byte* bytes, int first, int64_t unit_bytes,
                   std::vector<std::byte>& room) {
  const auto unit = [&](int i) { return bytes + (move.Source(i) - first) * unit_bytes; };
  if (move.length == move.count || move.length == move.stride) return unit(0);
  room.resize(move.count * unit_bytes);
  for (int i = 0; i < move.count; i += move.length) {
    std::copy_n(unit(i), move.length * unit_bytes, &room[i * unit_bytes]);
  }
  return room.data();
}

void Transpose(const std::byte* from, int rows, int cols, int element_bytes, std::byte* to) {
  (element_bytes == 2 ? TransposeInTiles<2> : TransposeInTiles<4>)(from, rows, cols, to);
}

}  // namespace lockstep
