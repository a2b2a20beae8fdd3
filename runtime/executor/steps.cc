#include "runtime/executor/steps.h"

#include "runtime/executor/graph_padding.h"

namespace lockstep {
namespace {

auto Given(LogitRows& rows) {
  return std::tie(rows.rows, rows.temperatures, rows.top, rows.ranked, rows.token_ids);
}
auto Given(DrawnRows& rows) {
  return std::tuple_cat(Given(static_cast<LogitRows&>(rows)),
                        std::tie(rows.sampling, rows.penalties));
}
auto Given(Step& step) {
  return std::tuple_cat(std::tie(step.token_ids, step.positions, step.cache_rows, step.ahead,
                                 step.padding, step.as_graph, step.rank_tokens, step.sequences,
                                 step.block_table, step.copy_from, step.copy_to, step.window_rows,
                                 step.window_block_table, step.returned, step.return_kept),
                        Given(step.sampled), Given(step.processed), Given(step.scored));
}

auto Found(LogitRows& rows) {
  return std::tie(rows.token_ids, rows.logprobs, rows.top_ids, rows.top_logprobs, rows.ranks);
}
auto Found(Step& step) {
  return std::tuple_cat(std::tie(step.kept, step.routes, step.logits), Found(step.sampled),
                        Found(step.processed), Found(step.scored));
}

// A card waits for its peers without a timeout of its own. A CPU's exchanges have one each.
template <typename Work>
auto Watched(Model& model, const Work& work) {
  return model.backend->device().Queues() ? model.group->Watched(work) : work();
}

void Start(Model& model, Step& step) {
  Watched(model, [&] { model.runner->Start(step, model.cache); });
}

absl::Status Finish(Model& model, const Step& step) {
  const absl::Status status = Watched(model, [&] { return model.runner->Finish(step); });
  LS_RETURN_IF_ERROR(WithContext(status, "the device failed"));
  return model.collectives != nullptr ? model.collectives->Fault() : absl::OkStatus();
}

}  // namespace

void StartSteps(Model& model, std::span<Step* const> steps) {
  if (model.backend->device().Queues()) PadForGraphs(steps, model.scheduling);
  for (Step* step : steps) {
    for (const Step* each : steps) step->rank_tokens.push_back(each->tokens());
  }
  for (int rank = 1; rank < std::ssize(steps); ++rank) {
    model.group->Send(rank, Order::kStartStep, Given(*steps[rank]));
  }
  Start(model, *steps[0]);
}

absl::Status FinishSteps(Model& model, std::span<Step* const> steps) {
  model.group->Tell(Order::kFinishStep);
  LS_RETURN_IF_ERROR(Finish(model, *steps[0]));
  for (int rank = 1; rank < std::ssize(steps); ++rank) {
    Group& group = *model.group;
    LS_RETURN_IF_ERROR(group.Watched([&] { return group.Receive(rank, Found(*steps[rank])); }));
  }
  return absl::OkStatus();
}

absl::Status FollowStart(Model& model, Message& order, Step& step) {
  LS_RETURN_IF_ERROR(order.Take(Given(step)));
  Start(model, step);
  return absl::OkStatus();
}

absl::Status FollowFinish(Model& model, Step& step) {
  LS_RETURN_IF_ERROR(Finish(model, step));
  model.group->Send(0, Found(step));
  return absl::OkStatus();
}

}  // namespace lockstep
