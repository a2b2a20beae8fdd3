#pragma once

#include <set>
#include <string>

#include "absl/status/status.h"
#include "loaders/folded_names.h"

namespace lockstep {

// Lists what is wrong with any number of tensors in one line that fits a gRPC status. Names that
// differ only in their numbers share an entry: "model.layers.{0-47}.mlp.gate.weight: missing".
class TensorProblems {
 public:
  // A tensor's first problem is the one that counts.
  void Add(const std::string& name, const std::string& problem);
  bool Has(const std::string& name) const { return names_.contains(name); }
  // INVALID_ARGUMENT, or OK if there are none.
  absl::Status status() const;

 private:
  std::set<std::string> names_;
  FoldedNames folded_{/*most_groups=*/1000};  // more than a message holds
};

}  // namespace lockstep
