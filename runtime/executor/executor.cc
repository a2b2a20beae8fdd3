#include "runtime/executor/executor.h"

#include "runtime/executor/graph_padding.h"

namespace lockstep {

void Executor::Start(std::span<Step* const> steps) {
  if (worker_->backend().device().Queues()) PadForGraphs(steps, model());
  for (Step* step : steps) {
    for (const Step* each : steps) step->input.group_tokens.push_back(each->input.tokens());
  }
  const ParallelLayout& layout = model().layout;
  for (int rank = 1; rank < layout.size(); ++rank) {
    worker_->group().Send(rank, IndexOf<command::StartStep>(), steps[rank / layout.tp]->input);
  }
  worker_->Start(*steps[0]);
}

absl::Status Executor::Finish(std::span<Step* const> steps) {
  Tell(command::FinishStep());
  LS_RETURN_IF_ERROR(worker_->Finish(*steps[0]));
  Group& group = worker_->group();
  const int tp = group.layout().tp;
  for (int rank = 1; rank < group.size(); ++rank) {
    // No result stands until every rank that had a part in it has reported no fault.
    LS_RETURN_IF_ERROR(group.Watched([&] {
      return rank % tp == 0 ? group.Receive(rank, steps[rank / tp]->result) : group.Receive(rank);
    }));
  }
  return absl::OkStatus();
}

absl::Status Executor::WriteWeights(const TensorSource& source, const WriteRules& rules) {
  Tell(command::UpdateByRelay());
  return worker_->WriteRelayed(&source, rules);
}

absl::Status Executor::WriteWeightsFromDisk(const std::string& folder, const WriteRules& rules) {
  Tell(command::UpdateFromDisk{folder, rules.partial});
  return worker_->WriteFromDisk(folder, rules);
}

absl::Status Executor::WriteWeightsByBroadcast(const std::string& group, const TensorMap& tensors,
                                               Packing packing, const WriteRules& rules) {
  command::UpdateByBroadcast update{.group = group, .packing = packing, .partial = rules.partial};
  for (const auto& [name, tensor] : tensors) {
    update.tensors.emplace_back(name, tensor.dtype, tensor.shape, tensor.bytes, tensor.file_offset);
  }
  Tell(update);
  return worker_->WriteBroadcast(update, rules);
}

absl::StatusOr<std::string> Executor::HashWeights() {
  Tell(command::HashWeights());
  return worker_->HashWeights();
}

absl::Status Executor::JoinBroadcast(const command::JoinBroadcast& join) {
  Tell(join);
  // The group keeps this for its later waits, which are other callers'.
  return worker_->JoinBroadcast(join, [this] { return abandoned_ && abandoned_(); });
}

void Executor::LeaveBroadcast(const std::string& name) {
  Tell(command::LeaveBroadcast{name});
  worker_->LeaveBroadcast(name);
}

absl::Status Executor::Sleep(bool discard_weights) {
  Tell(command::Sleep{discard_weights});
  return worker_->Sleep(discard_weights);
}

absl::Status Executor::Wake() {
  Tell(command::Wake());
  return worker_->Wake();
}

}  // namespace lockstep
