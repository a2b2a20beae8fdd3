// What rank 0 tells the other ranks to do. It then does the same itself.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "runtime/executor/step.h"
#include "runtime/weights/broadcast_source.h"

namespace lockstep {

namespace command {

using StartStep = StepInput;  // Each rank gets its own.
struct FinishStep {};         // the oldest, whose StepResult is the reply

// From a source that only rank 0 has.
struct UpdateByRelay {};

// Each rank reads its own share.
struct UpdateFromDisk {
  std::string folder;
  bool partial = false;

  static void Fields(auto& self, const auto& visit) { visit(self.folder, self.partial); }
};

// Each rank receives everything, as broadcast_source.h describes.
struct UpdateByBroadcast {
  // A name, and its StoredTensor's type, shape, bytes and offset.
  using Tensor = std::tuple<std::string, std::string, std::vector<int64_t>, int64_t, int64_t>;

  std::string group;
  std::vector<Tensor> tensors;
  Packing packing;
  bool partial = false;

  static void Fields(auto& self, const auto& visit) {
    visit(self.group, self.tensors, self.packing, self.partial);
  }
};

struct HashWeights {};

// Joins a trainer's NCCL group in place of any of that name, with our rank 0 as its `first_rank`.
struct JoinBroadcast {
  std::string name;
  std::string id;
  int first_rank = 0;
  int world_size = 0;
  std::chrono::seconds timeout{};
  bool warm_up = true;  // as in NcclOptions

  static void Fields(auto& self, const auto& visit) {
    visit(self.name, self.id, self.first_rank, self.world_size, self.timeout, self.warm_up);
  }
};

struct LeaveBroadcast {
  std::string name;

  static void Fields(auto& self, const auto& visit) { visit(self.name); }
};

struct Sleep {
  bool discard_weights = false;
};

struct Wake {};
struct Stop {};

}  // namespace command

// A message is its index here, and then the command.
using Command = std::variant<command::StartStep, command::FinishStep, command::UpdateByRelay,
                             command::UpdateFromDisk, command::UpdateByBroadcast,
                             command::HashWeights, command::JoinBroadcast, command::LeaveBroadcast,
                             command::Sleep, command::Wake, command::Stop>;

}  // namespace lockstep
