#include "runtime/executor/follower.h"

#include <deque>
#include <variant>

namespace lockstep {
namespace {

template <size_t kIndex = 0>
absl::StatusOr<Command> ParseCommand(size_t index, Message& message) {
  if constexpr (kIndex < std::variant_size_v<Command>) {
    if (index != kIndex) return ParseCommand<kIndex + 1>(index, message);
    Command command(std::in_place_index<kIndex>);
    LS_RETURN_IF_ERROR(message.Take(std::get<kIndex>(command)));
    return command;
  } else {
    return absl::InternalError("rank 0 sent an unknown command");
  }
}

// Each call fails only if the rank cannot go on.
class Follower {
 public:
  explicit Follower(Worker& worker) : worker_(worker) {}

  absl::Status operator()(command::StartStep& input) {
    worker_.Start(started_.emplace_back(Step{std::move(input)}));
    return absl::OkStatus();
  }
  absl::Status operator()(command::FinishStep) {
    LS_RETURN_IF_ERROR(worker_.Finish(started_.front()));
    Group& group = worker_.group();
    group.layout().tp_rank() == 0 ? group.Send(0, started_.front().result) : group.Send(0);
    started_.pop_front();
    return absl::OkStatus();
  }
  absl::Status operator()(command::UpdateByRelay) {
    return After(worker_.WriteRelayed(nullptr, {}));
  }
  absl::Status operator()(const command::UpdateFromDisk& update) {
    return After(worker_.WriteFromDisk(update.folder, {update.partial}));
  }
  absl::Status operator()(const command::UpdateByBroadcast& update) {
    return After(worker_.WriteBroadcast(update, {update.partial}));
  }
  absl::Status operator()(command::HashWeights) { return After(worker_.HashWeights().status()); }
  absl::Status operator()(const command::JoinBroadcast& join) {
    return After(worker_.JoinBroadcast(join, nullptr));
  }
  absl::Status operator()(const command::LeaveBroadcast& leave) {
    worker_.LeaveBroadcast(leave.name);
    return After(absl::OkStatus());
  }
  absl::Status operator()(command::Sleep sleep) {
    return After(worker_.Sleep(sleep.discard_weights));
  }
  absl::Status operator()(command::Wake) { return After(worker_.Wake()); }
  absl::Status operator()(command::Stop) {
    stopped_ = true;
    return absl::OkStatus();
  }

  bool stopped() const { return stopped_; }

 private:
  // Rank 0 has had the same outcome, and reports it.
  absl::Status After(const absl::Status& /*outcome*/) const {
    return worker_.backend().device().Fault();
  }

  Worker& worker_;
  std::deque<Step> started_;
  bool stopped_ = false;
};

}  // namespace

absl::Status Follow(Worker& worker) {
  for (Follower follower(worker); !follower.stopped();) {
    LS_ASSIGN_OR_RETURN(Message message, worker.group().Next(0));
    size_t index = 0;
    LS_RETURN_IF_ERROR(message.Take(index));
    LS_ASSIGN_OR_RETURN(Command command, ParseCommand(index, message));
    LS_RETURN_IF_ERROR(std::visit(follower, command));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
