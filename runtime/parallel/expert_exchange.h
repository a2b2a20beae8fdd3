// Takes tokens to the ranks that hold their experts, and brings each (token, expert) row back.
//
// A token goes once to every rank, with its expert ids, and each picks out its own slots. With 8
// experts a token that is little more than sending it only where it is wanted, and it needs no
// counts. The rows return in one of two ways:
//  - In a graph the host can know nothing, so every pair of ranks exchanges a row for every slot.
//  - Otherwise the host reads the ids back, and exactly the computed rows travel.
#pragma once

#include <vector>

#include "kernels/arena.h"
#include "kernels/collectives.h"
#include "kernels/ops.h"
#include "runtime/parallel/layout.h"

namespace lockstep {

class ExpertExchange {
 public:
  struct Shape {
    int hidden = 0;
    int experts = 0;
    int top_k = 0;
    DType dtype = DType::kBf16;
    int max_tokens = 0;             // of one rank in a step
    int max_graph_tokens = 0;       // the same in a graph
    int64_t max_padding_bytes = 0;  // that a rank may send in one layer, to keep a graph whole
  };

  // What this rank's experts are to compute.
  struct Work {
    Matrix x;
    RowGroups groups;
    Matrix out;
  };

  // The references must outlive it.
  static absl::StatusOr<std::unique_ptr<ExpertExchange>> Make(Ops& ops, Device& device,
                                                              Collectives& collectives,
                                                              ParallelLayout layout,
                                                              const Shape& shape);

  // The most rows of any Work.
  int max_rows() const { return layout_.ep * shape_.max_tokens * rows_per_token(); }

  // Before a step, and outside any recording. In a graph every rank has as many tokens, and those
  // of an idle one go to no expert.
  void Begin(const std::vector<int32_t>& rank_tokens, bool in_graph, bool idle);

  // Every rank calls these two for each layer, in turn.
  Work Scatter(const Matrix& x, int32_t* expert_ids);
  // Sets `rows` and `slot_rows`.
  void Gather(const Work& work, CombineArgs& routed);

 private:
  ExpertExchange(Ops& ops, Device& device, Collectives& collectives, ParallelLayout layout,
                 const Shape& shape)
      : ops_(ops), device_(device), collectives_(collectives), layout_(layout), shape_(shape) {}

  int rows_per_token() const { return std::min(shape_.top_k, own_.count); }
  int TokensOf(int rank) const { return first_tokens_[rank + 1] - first_tokens_[rank]; }
  void LayOut(Arena& arena);
  // Each fills `sends_`, `receives_` and `own_rows_` for the return, and gives the rows to compute.
  int PlanEverySlot(const int32_t* expert_ids);
  int PlanFromIds();

  Ops& ops_;
  Device& device_;
  Collectives& collectives_;
  const ParallelLayout layout_;
  const Shape shape_;
  const Shard own_ = layout_.ExpertsOf(layout_.rank, shape_.experts);

  std::vector<int32_t> first_tokens_;  // of each rank among all, and then their number
  bool in_graph_ = false;
  bool failed_ = false;  // so the ids may be anything
  std::vector<Transfer> sends_, receives_;
  std::vector<int32_t> host_ids_, host_places_, host_own_rows_;

  Arena memory_;
  Matrix all_x_, computed_, outgoing_, incoming_;
  int32_t *all_ids_ = nullptr, *offsets_ = nullptr, *sources_ = nullptr;
  int32_t* computed_rows_ = nullptr;  // by slot of all ranks, as is the next
  int32_t* places_ = nullptr;         // in `outgoing_`
  int32_t* sent_ids_ = nullptr;       // by slot of this rank, as is the next
  int32_t* own_rows_ = nullptr;       // in `incoming_`
  int32_t* shown_ids_ = nullptr;      // by expert, as is the next
  int32_t* owners_rows_ = nullptr;    // where its rank's rows start in `incoming_`, in a graph
};

}  // namespace lockstep
