// Takes tokens to the ranks that hold their experts, and brings each (token, expert) row back.
//
// A token goes once to every rank, with its expert ids, and each picks out its own slots. With 8
// experts a token that is little more than sending it only where it is wanted, and it needs no
// counts. NCCL takes a message's size from the host, so the rows return in one of two ways:
//  - Exactly the computed rows travel. The host reads the ids back and plans the messages while the
//    device computes the experts, which needs no plan. In a graph that splits the recording.
//  - In a small graph every pair of ranks exchanges a row for every slot, without the host.
// Either way there is room for every token to choose the same rank's experts.
#pragma once

#include <vector>

#include "kernels/arena.h"
#include "kernels/collectives.h"
#include "kernels/ops.h"
#include "runtime/parallel/layout.h"

namespace lockstep {

class ExpertExchange {
 public:
  // The same on every rank.
  struct Shape {
    int hidden = 0;
    int experts = 0;
    int top_k = 0;
    DType dtype = DType::kBf16;
    int max_tokens = 0;        // of one rank in a step
    int max_graph_tokens = 0;  // the same in a graph
    // What a rank may send in unused rows in one layer, to keep a graph whole. 0 never pads.
    int64_t max_padding_bytes = 0;
  };

  // What this rank's experts are to compute.
  struct Work {
    Matrix x;
    RowGroups groups;
    Matrix out;
  };

  // The references must outlive it, and it must outlive any graph that it is recorded in.
  static absl::StatusOr<std::unique_ptr<ExpertExchange>> Make(Ops& ops, Device& device,
                                                              Collectives& collectives,
                                                              ParallelLayout layout,
                                                              const Shape& shape);

  // The most rows of any Work.
  int max_rows() const { return layout_.ep * shape_.max_tokens * rows_per_token(); }

  // Before each step, a replayed one too, and outside any recording. The counts may differ and may
  // be zero, but a graph must be replayed with those that it was recorded with. In a graph, the
  // tokens of an idle rank go to no expert.
  void Begin(const std::vector<int32_t>& rank_tokens, bool in_graph, bool idle);

  // Every rank calls these two for each layer, in turn, even if it has no tokens.
  Work Scatter(const Matrix& x, int32_t* expert_ids);
  // Sets `rows` and `slot_rows`.
  void Gather(const Work& work, CombineArgs& routed);

 private:
  ExpertExchange(Ops& ops, Device& device, Collectives& collectives, ParallelLayout layout,
                 const Shape& shape)
      : ops_(ops), device_(device), collectives_(collectives), layout_(layout), shape_(shape) {}

  int rows_per_token() const { return std::min(shape_.top_k, own_.count); }
  int TokensOf(int rank) const { return first_tokens_[rank + 1] - first_tokens_[rank]; }
  int SlotsOf(int rank) const { return TokensOf(rank) * shape_.top_k; }
  int FirstSlotOf(int rank) const { return first_tokens_[rank] * shape_.top_k; }
  int MostPaddedTokens() const;
  void LayOut(Arena& arena);

  void ShareTokens(const Matrix& x, int32_t* expert_ids);
  void RequestIds();
  // Each fills `sends_`, `receives_` and `plan_` for the return.
  void PlanEverySlot(const int32_t* expert_ids);
  void PlanFromIds();
  void ReturnRows(const Work& work, const int32_t* places);

  Ops& ops_;
  Device& device_;
  Collectives& collectives_;
  const ParallelLayout layout_;
  const Shape shape_;
  const Shard own_ = layout_.ExpertsOf(layout_.rank, shape_.experts);
  const int most_padded_tokens_ = MostPaddedTokens();  // of one rank

  std::vector<int32_t> first_tokens_;  // of each rank among all, and then their number
  bool in_graph_ = false;
  bool pads_ = false;
  Fence ids_arrived_ = 0;
  std::vector<Transfer> sends_, receives_;
  std::vector<int32_t> host_ids_, host_plan_;

  Arena memory_;
  Matrix all_x_, computed_, outgoing_, incoming_;
  int32_t *all_ids_ = nullptr, *offsets_ = nullptr, *sources_ = nullptr;
  int32_t* computed_rows_ = nullptr;  // by slot of all ranks
  int32_t* sent_ids_ = nullptr;       // by slot of this rank
  // For each slot of this rank, its row in `incoming_`. Then, without padding, for each slot of all
  // ranks, its row in `outgoing_`. They are one array so that a layer takes one upload.
  int32_t* plan_ = nullptr;
  int32_t* shown_ids_ = nullptr;    // by expert, as is the next
  int32_t* owners_rows_ = nullptr;  // where its rank's rows start in `incoming_`, with padding
};

}  // namespace lockstep
