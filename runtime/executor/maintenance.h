// What may be done to a model between steps. Run these through the Controller. Rank 0 tells
// the other ranks, and each has the same outcome on all.
#pragma once

#include "runtime/executor/model.h"

namespace lockstep {

// Rank 0's last word on a write that nothing else has refused.
using AdmitPlan = std::function<absl::Status(const LoadPlan&)>;

struct WriteRules {
  bool partial = false;     // tensors may be missing, and keep their values
  TensorProblems problems;  // that the caller has found, to be listed with the others
  AdmitPlan admit;          // may be null
};

// These write in place. The model's cache_epoch rises if any rank may have changed a weight, even
// in a write that fails.
//
// From a source that only rank 0 has.
absl::Status WriteWeights(Model& model, const TensorSource& source, const WriteRules& rules);
// Each rank reads its own share.
absl::Status WriteWeightsFromDisk(Model& model, const std::string& folder, const WriteRules& rules);
// Each rank receives everything, as broadcast_source.h describes.
absl::Status WriteWeightsByBroadcast(Model& model, const TensorMap& tensors, int64_t packed_bytes,
                                     const WriteRules& rules);

// As WeightStore::Hash. Every slot must hold a whole tensor.
absl::StatusOr<std::string> HashWeights(Model& model);

// Joins a trainer's NCCL group in place of any earlier one, with our rank 0 as its `first_rank`.
absl::Status JoinBroadcast(Model& model, const std::string& id, int first_rank, int world_size,
                           std::chrono::seconds timeout);

// Frees the KV cache and the activations, and moves the weights to the host or drops them.
absl::Status Sleep(Model& model, bool discard_weights);
// After a failure it still sleeps, and may be woken again.
absl::Status Wake(Model& model);

// What the other ranks do when they are told of one of the above. Rank 0 reports its outcome, so
// this fails only if the rank cannot go on.
absl::Status FollowMaintenance(Model& model, Order order, Message& arguments);

}  // namespace lockstep
