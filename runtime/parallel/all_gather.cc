#include "runtime/parallel/all_gather.h"

namespace lockstep {
namespace {

struct Transfers {
  std::vector<Transfer> sends, receives;

  // `piece_of(tp_rank)` is dense.
  void Add(const ParallelLayout& layout, const std::function<Matrix(int)>& piece_of) {
    const auto transfer = [&](int peer, const Matrix& piece) {
      return Transfer{layout.first_of_group() + peer, piece.data,
                      static_cast<size_t>(piece.rows) * piece.cols * SizeOf(piece.dtype)};
    };
    for (int peer = 0; peer < layout.tp; ++peer) {
      if (peer == layout.tp_rank()) continue;
      sends.push_back(transfer(peer, piece_of(layout.tp_rank())));
      receives.push_back(transfer(peer, piece_of(peer)));
    }
  }
};

}  // namespace

void TensorGroup::GatherRows(const Matrix& whole, const std::function<Shard(int)>& rows_of) const {
  Transfers transfers;
  transfers.Add(layout, [&](int rank) {
    const Shard rows = rows_of(rank);
    return whole.Rows(rows.first, rows.count);
  });
  collectives->Exchange(transfers.sends, transfers.receives);
}

// Any padding at the end of a row travels with the last piece, and keeps its rows aligned too.
ColumnGather::ColumnGather(const TensorGroup& group, const Partition& columns,
                           const Matrix& largest, Arena& scratch)
    : group_(group), own_cols_(columns.Own(largest.cols)) {
  if (!columns.splits()) return;
  const auto stride = static_cast<int>(largest.stride);
  join_.pieces = scratch.Rows(largest.rows, stride, largest.dtype).data;
  join_.count = group.layout.tp;
  for (int rank = 0; rank < join_.count; ++rank) join_.cuts[rank] = columns.Of(rank)[0].first;
  join_.cuts[join_.count] = stride;
}

// The pieces of a single row are in their places already.
JoinColumnsArgs ColumnGather::JoinInto(const Matrix& whole) const {
  JoinColumnsArgs join = join_;
  join.out = whole.Cols(0, join.cuts[join.count]);
  if (whole.rows == 1) join.pieces = whole.data;
  return join;
}

Matrix ColumnGather::Own(const Matrix& whole) const {
  if (!splits()) return whole;
  const int32_t* cut = &join_.cuts[group_.layout.tp_rank()];
  return JoinInto(whole).Piece(cut[0], cut[1]).Cols(0, own_cols_);
}

void ColumnGather::Run(Ops& ops, std::initializer_list<Pending> gathers) {
  Transfers transfers;
  Collectives* collectives = nullptr;
  for (const auto& [gather, whole] : gathers) {
    if (!gather.splits() || whole.rows == 0) continue;
    const JoinColumnsArgs join = gather.JoinInto(whole);
    transfers.Add(gather.group_.layout,
                  [&](int rank) { return join.Piece(join.cuts[rank], join.cuts[rank + 1]); });
    collectives = gather.group_.collectives;
  }
  if (collectives == nullptr) return;
  collectives->Exchange(transfers.sends, transfers.receives);
  for (const auto& [gather, whole] : gathers) {
    if (gather.splits() && whole.rows > 1) ops.JoinColumns(gather.JoinInto(whole));
  }
}

}  // namespace lockstep
