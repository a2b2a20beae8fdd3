// The exchanges of a tensor-parallel group. Each value comes from one rank, and nothing is added.
#pragma once

#include <initializer_list>
#include <vector>

#include "kernels/arena.h"
#include "kernels/collectives.h"
#include "runtime/parallel/partition.h"

namespace lockstep {

// This rank's view of its group.
struct TensorGroup {
  ParallelLayout layout;
  Collectives* collectives = nullptr;  // It may be null in a group of one, or if nothing will run.

  // Each rank has written its own run of the dense matrix's rows, and gets those of the others.
  void GatherRows(const Matrix& whole, const std::function<Shard(int tp_rank)>& rows_of) const;
};

// Gives every rank a matrix of which each has computed some columns. `whole` is always the same
// kind of matrix: any rows of it, from its column 0 on.
class ColumnGather {
 public:
  struct Pending {
    const ColumnGather& gather;
    Matrix whole;
  };

  // Of columns that are not split. It does nothing.
  ColumnGather() = default;
  // The ranks' columns follow one another. `largest` has the most rows that `whole` will.
  ColumnGather(const TensorGroup& group, const Partition& columns, const Matrix& largest,
               Arena& scratch);

  // Where this rank writes its columns, of which it may have none.
  Matrix Own(const Matrix& whole) const;
  void Run(Ops& ops, const Matrix& whole) const { Run(ops, {{*this, whole}}); }
  // Several in one exchange.
  static void Run(Ops& ops, std::initializer_list<Pending> gathers);

 private:
  bool splits() const { return join_.count > 0; }
  JoinColumnsArgs JoinInto(const Matrix& whole) const;

  TensorGroup group_;
  int own_cols_ = 0;
  JoinColumnsArgs join_;
};

}  // namespace lockstep
