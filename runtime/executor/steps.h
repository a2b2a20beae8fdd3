// Runs a step on every rank. The others take part in its exchanges even with no rows of their own.
#pragma once

#include <span>

#include "runtime/executor/model.h"

namespace lockstep {

// Runner::Start and Runner::Finish on rank 0, which gives one step for each rank.
void StartSteps(Model& model, std::span<Step* const> steps);
absl::Status FinishSteps(Model& model, std::span<Step* const> steps);

// What the other ranks do on those two orders.
absl::Status FollowStart(Model& model, Message& order, Step& step);
absl::Status FollowFinish(Model& model, Step& step);

}  // namespace lockstep
