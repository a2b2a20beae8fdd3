#include "runtime/parallel/expert_exchange.h"

#include <algorithm>
#include <numeric>

#include "base/check.h"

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
    rows[expert] =
        layout.OwnerOf(expert, shape.experts) * exchange->most_padded_tokens_ * shape.top_k;
  }
  Upload(device, exchange->owners_rows_, rows);
  return exchange;
}

// With padding, a rank sends each other rank a row for each of its slots, and on average one in
// `ep` of those is used. Counting every rank as full as the fullest makes them all choose alike.
int ExpertExchange::MostPaddedTokens() const {
  if (shape_.max_padding_bytes == 0) return 0;
  const int64_t others = layout_.ep - 1;
  const int64_t token_bytes = int64_t{shape_.top_k} * shape_.hidden * SizeOf(shape_.dtype);
  const int64_t padding = others * token_bytes * others / layout_.ep;
  if (padding == 0) return shape_.max_graph_tokens;
  return static_cast<int>(
      std::min<int64_t>(shape_.max_padding_bytes / padding, shape_.max_graph_tokens));
}

void ExpertExchange::LayOut(Arena& arena) {
  const int own_slots = shape_.max_tokens * shape_.top_k, all_slots = layout_.ep * own_slots;
  const int padded_slots = layout_.ep * most_padded_tokens_ * shape_.top_k;
  const auto rows = [&](int count) { return arena.Rows(count, shape_.hidden, shape_.dtype); };
  all_x_ = rows(layout_.ep * shape_.max_tokens);
  computed_ = rows(max_rows());
  outgoing_ = rows(std::max(max_rows(), padded_slots));
  incoming_ = rows(std::max(own_slots, padded_slots));
  for (int32_t** array : {&all_ids_, &sources_, &computed_rows_}) {
    *array = arena.Array<int32_t>(all_slots);
  }
  sent_ids_ = arena.Array<int32_t>(own_slots);
  plan_ = arena.Array<int32_t>(own_slots + all_slots);
  for (int32_t** array : {&offsets_, &shown_ids_, &owners_rows_}) {
    *array = arena.Array<int32_t>(shape_.experts + 1);
  }
}

void ExpertExchange::Begin(const std::vector<int32_t>& rank_tokens, bool in_graph, bool idle) {
  first_tokens_.assign(1, 0);
  std::partial_sum(rank_tokens.begin(), rank_tokens.end(), std::back_inserter(first_tokens_));
  in_graph_ = in_graph;
  pads_ = in_graph && std::ranges::max(rank_tokens) <= most_padded_tokens_;
  if (!in_graph) return;
  host_ids_.assign(shape_.experts, -1);
  if (!idle) std::iota(host_ids_.begin(), host_ids_.end(), 0);
  Upload(device_, shown_ids_, host_ids_);
}

ExpertExchange::Work ExpertExchange::Scatter(const Matrix& x, int32_t* expert_ids) {
  LS_CHECK(x.rows == TokensOf(layout_.rank));
  ShareTokens(x, expert_ids);
  if (pads_) {
    PlanEverySlot(expert_ids);
  } else {
    device_.OutsideGraph([this] { RequestIds(); });
  }
  // After a failed exchange the ids may be anything, and could ask for more rows than there are.
  const int tokens = in_graph_ || collectives_.Fault().ok() ? first_tokens_.back() : 0;
  const int top_k = shape_.top_k;
  ops_.Dispatch(
      {all_ids_, tokens, top_k, own_.count, offsets_, sources_, computed_rows_, own_.first});
  // There is room for every slot, and this rank's share of them is what to expect.
  const auto share = static_cast<int>((int64_t{tokens} * top_k + layout_.ep - 1) / layout_.ep);
  return {all_x_.Rows(0, tokens),
          {offsets_, sources_, share},
          computed_.Rows(0, tokens * rows_per_token())};
}

void ExpertExchange::Gather(const Work& work, CombineArgs& routed) {
  if (pads_) {
    ReturnRows(work, nullptr);
  } else {
    device_.OutsideGraph([this, work] {
      PlanFromIds();
      ReturnRows(work, plan_ + SlotsOf(layout_.rank));
    });
  }
  routed.rows = incoming_;
  routed.slot_rows = plan_;
}

void ExpertExchange::ShareTokens(const Matrix& x, int32_t* expert_ids) {
  const int slots = SlotsOf(layout_.rank);
  if (in_graph_) ops_.LookUp({slots, expert_ids, shown_ids_, 0, sent_ids_});
  sends_.clear();
  receives_.clear();
  for (int peer = 0; peer < layout_.ep; ++peer) {
    sends_.push_back(Rows(peer, x, 0, x.rows));
    sends_.push_back(Ids(peer, in_graph_ ? sent_ids_ : expert_ids, slots));
    receives_.push_back(Rows(peer, all_x_, first_tokens_[peer], TokensOf(peer)));
    receives_.push_back(Ids(peer, all_ids_ + FirstSlotOf(peer), SlotsOf(peer)));
  }
  collectives_.Exchange(sends_, receives_);
}

void ExpertExchange::RequestIds() {
  host_ids_.resize(FirstSlotOf(layout_.ep));
  device_.Download(host_ids_.data(), all_ids_, host_ids_.size() * sizeof(int32_t));
  ids_arrived_ = device_.Mark();
}

void ExpertExchange::PlanEverySlot(const int32_t* expert_ids) {
  const int slots = SlotsOf(layout_.rank);
  sends_.clear();
  receives_.clear();
  for (int peer = 0; peer < layout_.ep; ++peer) {
    sends_.push_back(Rows(peer, outgoing_, FirstSlotOf(peer), SlotsOf(peer)));
    receives_.push_back(Rows(peer, incoming_, peer * most_padded_tokens_ * shape_.top_k, slots));
  }
  ops_.LookUp({slots, expert_ids, owners_rows_, 1, plan_});
}

// Both ends put the rows between them in the order of their slots. After a failure nothing travels.
void ExpertExchange::PlanFromIds() {
  const bool arrived = device_.Await(ids_arrived_).ok() && collectives_.Fault().ok();
  host_plan_.assign(SlotsOf(layout_.rank) + host_ids_.size(), 0);
  const std::span<int32_t> own_rows = std::span(host_plan_).first(SlotsOf(layout_.rank));
  const std::span<int32_t> places = std::span(host_plan_).subspan(own_rows.size());

  // Numbers those of one rank's slots whose experts `holder` has, from `next` on.
  const auto number = [&](int rank, int holder, std::span<int32_t> rows, int next) {
    const int32_t* ids = host_ids_.data() + FirstSlotOf(rank);
    const Shard held = layout_.ExpertsOf(holder, shape_.experts);
    for (int slot = 0; slot < SlotsOf(rank); ++slot) {
      if (ids[slot] >= held.first && ids[slot] < held.end()) rows[slot] = next++;
    }
    return next;
  };
  sends_.clear();
  receives_.clear();
  for (int peer = 0, sent = 0, received = 0; arrived && peer < layout_.ep; ++peer) {
    const int sent_end = number(peer, layout_.rank, places.subspan(FirstSlotOf(peer)), sent);
    const int received_end = number(layout_.rank, peer, own_rows, received);
    sends_.push_back(Rows(peer, outgoing_, sent, sent_end - sent));
    receives_.push_back(Rows(peer, incoming_, received, received_end - received));
    sent = sent_end;
    received = received_end;
  }
  Upload(device_, plan_, host_plan_);
}

void ExpertExchange::ReturnRows(const Work& work, const int32_t* places) {
  ops_.CopyRows({work.x.rows * shape_.top_k, work.out, computed_rows_, outgoing_, places});
  collectives_.Exchange(sends_, receives_);
}

}  // namespace lockstep
