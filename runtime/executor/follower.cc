#include "runtime/executor/follower.h"

#include <deque>

#include "runtime/executor/maintenance.h"
#include "runtime/executor/steps.h"

namespace lockstep {

absl::Status Follow(Model& model) {
  std::deque<Step> started;
  while (true) {
    LS_ASSIGN_OR_RETURN(Message message, model.group->Next(0));
    Order order{};
    LS_RETURN_IF_ERROR(message.Take(order));
    if (order == Order::kStop) return absl::OkStatus();
    if (order == Order::kStartStep) {
      LS_RETURN_IF_ERROR(FollowStart(model, message, started.emplace_back()));
    } else if (order == Order::kFinishStep) {
      LS_RETURN_IF_ERROR(FollowFinish(model, started.front()));
      started.pop_front();
    } else {
      LS_RETURN_IF_ERROR(FollowMaintenance(model, order, message));
    }
  }
}

}  // namespace lockstep
