// Runs the statements on names and shapes alone, and says where each result's elements come from.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "loaders/aoa/view.h"
#include "loaders/tensor_problems.h"

namespace lockstep::aoa {

// It points into the program and the tensors that it was made from.
struct Plan {
  struct Output {
    View view;
    const Statement* statement = nullptr;  // that last assigned it, if any
    Place place;
  };
  // Two stored copies of the same values, which must be equal.
  struct Copies {
    View first;
    View second;
  };

  std::map<std::string, Output> outputs;
  std::vector<Copies> copies;
  std::set<std::string> added;         // by `_ -> name`
  std::vector<const Statement*> idle;  // that matched nothing
  TensorProblems losses;               // and whatever else the user should hear of
};

struct PlanOptions {
  // The tensors that are wanted, if that is known. A name that has been read is a result only if
  // it is here. Their shapes are not used.
  const TensorMap* destination = nullptr;
  // The sources are some of a checkpoint's. A statement with none of its inputs is passed over.
  bool partial = false;
  // Otherwise that holds only where these are the inputs, or all the results.
  std::function<bool(const std::string&)> may_be_absent;
  // The same for a statement whose * matches none of the destination.
  bool partial_destination = false;
};

absl::StatusOr<Plan> PlanForward(const Program& program, const TensorMap& sources,
                                 const PlanOptions& options);

// Fails if an output has the name of one of `tensors` and another shape. `owner` says whose those
// are: "the model".
absl::Status CheckShapes(const Plan& plan, const TensorMap& tensors, const char* owner);

}  // namespace lockstep::aoa
