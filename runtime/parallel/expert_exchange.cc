#include "runtime/parallel/expert_exchange.h"

#include <algorithm>
#include <numeric>

namespace lockstep {
namespace {

Transfer Rows(int peer, const Matrix& matrix, int first, int count) {
  return {peer, matrix.Address(first),
          static_cast<size_t>(count) * matrix.cols * SizeOf(matrix.dtype)};
}

Transfer Ids(int peer, int32_t* ids, int count) { return {peer, ids, count * sizeof(int32_t)}; }

void Upload(Device& device, int32_t* array, const std::vector<int32_t>& host) {
  device.Upload(array, host.data(), host.size() * sizeof(int32_t));
}

}  // namespace

absl::StatusOr<std::unique_ptr<ExpertExchange>> ExpertExchange::Make(Ops& ops, Device& device,
                                                                     Collectives& collectives,
                                                                     ParallelLayout layout,
                                                                     const Shape& shape) {
  if (int64_t{layout.ep} * shape.max_tokens * shape.top_k > 1 << 24) {
    return Invalid("--max-num-batched-tokens is %d, which over %d ranks passes 2^24 expert rows",
                   shape.max_tokens, layout.ep);
  }
  std::unique_ptr<ExpertExchange> exchange(
      new ExpertExchange(ops, device, collectives, layout, shape));
  LS_ASSIGN_OR_RETURN(exchange->memory_,
                      Arena::Make(device, "the experts' exchange (see --max-num-batched-tokens)",
                                  [&](Arena& arena) { exchange->LayOut(arena); }));
  std::vector<int32_t> rows(shape.experts);
  for (int expert = 0; expert < shape.experts; ++expert) {
    rows[expert] = layout.OwnerOf(expert, shape.experts) * shape.max_graph_tokens * shape.top_k;
  }
  Upload(device, exchange->owners_rows_, rows);
  return exchange;
}

void ExpertExchange::LayOut(Arena& arena) {
  const int own_slots = shape_.max_tokens * shape_.top_k;
  const int graph_slots = layout_.ep * shape_.max_graph_tokens * shape_.top_k;
  const auto rows = [&](int count) { return arena.Rows(count, shape_.hidden, shape_.dtype); };
  all_x_ = rows(layout_.ep * shape_.max_tokens);
  computed_ = rows(max_rows());
  outgoing_ = rows(std::max(max_rows(), graph_slots));
  incoming_ = rows(std::max(own_slots, graph_slots));
  for (int32_t** array : {&all_ids_, &sources_, &computed_rows_, &places_}) {
    *array = arena.Array<int32_t>(layout_.ep * own_slots);
  }
  for (int32_t** array : {&sent_ids_, &own_rows_}) *array = arena.Array<int32_t>(own_slots);
  for (int32_t** array : {&offsets_, &shown_ids_, &owners_rows_}) {
    *array = arena.Array<int32_t>(shape_.experts + 1);
  }
}

void ExpertExchange::Begin(const std::vector<int32_t>& rank_tokens, bool in_graph, bool idle) {
  first_tokens_.assign(1, 0);
  std::partial_sum(rank_tokens.begin(), rank_tokens.end(), std::back_inserter(first_tokens_));
  in_graph_ = in_graph;
  if (!in_graph) return;
  host_ids_.assign(shape_.experts, -1);
  if (!idle) std::iota(host_ids_.begin(), host_ids_.end(), 0);
  Upload(device_, shown_ids_, host_ids_);
}

ExpertExchange::Work ExpertExchange::Scatter(const Matrix& x, int32_t* expert_ids) {
  const int top_k = shape_.top_k;
  if (in_graph_) ops_.LookUp({x.rows * top_k, expert_ids, shown_ids_, 0, sent_ids_});
  sends_.clear();
  receives_.clear();
  for (int peer = 0; peer < layout_.ep; ++peer) {
    sends_.push_back(Rows(peer, x, 0, x.rows));
    sends_.push_back(Ids(peer, in_graph_ ? sent_ids_ : expert_ids, x.rows * top_k));
    receives_.push_back(Rows(peer, all_x_, first_tokens_[peer], TokensOf(peer)));
    receives_.push_back(Ids(peer, all_ids_ + first_tokens_[peer] * top_k, TokensOf(peer) * top_k));
  }
  collectives_.Exchange(sends_, receives_);

  sends_.clear();
  receives_.clear();
  const int rows = in_graph_ ? PlanEverySlot(expert_ids) : PlanFromIds();
  const int tokens = failed_ ? 0 : first_tokens_.back();
  ops_.Dispatch(
      {all_ids_, tokens, top_k, own_.count, offsets_, sources_, computed_rows_, own_.first});
  // In a graph `rows` has room for every slot, and this rank's share of them is what to expect.
  const auto share = static_cast<int>(int64_t{tokens} * top_k / layout_.ep);
  return {
      all_x_.Rows(0, tokens), {offsets_, sources_, in_graph_ ? share : 0}, computed_.Rows(0, rows)};
}

int ExpertExchange::PlanEverySlot(const int32_t* expert_ids) {
  const int slots = TokensOf(layout_.rank) * shape_.top_k;
  for (int peer = 0; peer < layout_.ep; ++peer) {
    sends_.push_back(Rows(peer, outgoing_, peer * slots, slots));
    receives_.push_back(
        Rows(peer, incoming_, peer * shape_.max_graph_tokens * shape_.top_k, slots));
  }
  ops_.LookUp({slots, expert_ids, owners_rows_, 1, own_rows_});
  return first_tokens_.back() * rows_per_token();
}

// Both ends put the rows between them in the order of their slots.
int ExpertExchange::PlanFromIds() {
  const int top_k = shape_.top_k;
  host_ids_.resize(static_cast<size_t>(first_tokens_.back()) * top_k);
  device_.Download(host_ids_.data(), all_ids_, host_ids_.size() * sizeof(int32_t));
  failed_ = !device_.Synchronize().ok() || !collectives_.Fault().ok();
  host_own_rows_.assign(static_cast<size_t>(TokensOf(layout_.rank)) * top_k, 0);
  host_places_.resize(host_ids_.size());

  int rows = 0, own_rows = 0;
  const int32_t* own_ids = host_ids_.data() + first_tokens_[layout_.rank] * top_k;
  for (int peer = 0; peer < layout_.ep && !failed_; ++peer) {
    // Numbers the slots whose experts `rank` holds, from `next` on.
    const auto number = [&](int rank, const int32_t* ids, std::span<int32_t> places, int& next) {
      const Shard held = layout_.ExpertsOf(rank, shape_.experts);
      const int before = next;
      for (size_t slot = 0; slot < places.size(); ++slot) {
        if (ids[slot] >= held.first && ids[slot] < held.end()) places[slot] = next++;
      }
      return next - before;
    };
    const int first_slot = first_tokens_[peer] * top_k;
    const int sent =
        number(layout_.rank, host_ids_.data() + first_slot,
               std::span(host_places_).subspan(first_slot, TokensOf(peer) * top_k), rows);
    const int received = number(peer, own_ids, host_own_rows_, own_rows);
    sends_.push_back(Rows(peer, outgoing_, rows - sent, sent));
    receives_.push_back(Rows(peer, incoming_, own_rows - received, received));
  }
  Upload(device_, places_, host_places_);
  Upload(device_, own_rows_, host_own_rows_);
  return rows;
}

void ExpertExchange::Gather(const Work& work, CombineArgs& routed) {
  ops_.CopyRows({work.x.rows * shape_.top_k, work.out, computed_rows_, outgoing_,
                 in_graph_ ? nullptr : places_});
  collectives_.Exchange(sends_, receives_);
  routed.rows = incoming_;
  routed.slot_rows = own_rows_;
}

}  // namespace lockstep
