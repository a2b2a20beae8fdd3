// All ranks' workers as one. It lives on rank 0, and tells the others each thing that it does.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "runtime/executor/worker.h"

namespace lockstep {

// One thread at a time may use it. Between steps, go through the Controller.
class Executor {
 public:
  explicit Executor(std::unique_ptr<Worker> worker) : worker_(std::move(worker)) {}

  // Of rank 0.
  const Worker& worker() const { return *worker_; }
  const ModelInfo& model() const { return worker_->model(); }

  // There is a step for each tensor-parallel group. Steps finish in the order in which they start.
  void Start(std::span<Step* const> steps);
  absl::Status Finish(std::span<Step* const> steps);

  // These are as Worker's.
  absl::Status WriteWeights(const TensorSource& source, const WriteRules& rules);
  absl::Status WriteWeightsFromDisk(const std::string& folder, const WriteRules& rules);
  absl::Status WriteWeightsByBroadcast(const std::string& group, const TensorMap& tensors,
                                       Packing packing, const WriteRules& rules);
  absl::StatusOr<std::string> HashWeights();
  absl::Status JoinBroadcast(const command::JoinBroadcast& join);
  void LeaveBroadcast(const std::string& name);
  absl::Status Sleep(bool discard_weights);
  absl::Status Wake();

  // A wait for a trainer ends once this returns true. It may be null.
  void GiveUpIf(std::function<bool()> abandoned) { abandoned_ = std::move(abandoned); }

  // Ends the other ranks. Nothing may follow.
  void Dismiss() const { Tell(command::Stop()); }

 private:
  template <typename One>
  void Tell(const One& command) const {
    worker_->group().Tell(IndexOf<One>(), command);
  }
  template <typename One>
  static size_t IndexOf() {
    return Command(std::in_place_type<One>).index();
  }

  const std::unique_ptr<Worker> worker_;
  std::function<bool()> abandoned_;
};

}  // namespace lockstep
