// The macros that make names: $LAYER_ID, $EXPERT_ID, $LAYER_ID_OFFSET, name[a:b] and *.
#pragma once

#include <functional>
#include <map>

#include "loaders/aoa/program.h"
#include "loaders/tensor_source.h"

namespace lockstep::aoa {

struct Operand {
  std::string name;
  const Name* written = nullptr;
};

// One instance of a statement. It is not many-to-many, and has what a split or a merge needs.
struct Step {
  const Statement* statement = nullptr;
  std::vector<Operand> left;
  std::vector<Operand> right;
};

struct Expansion {
  std::vector<Step> steps;             // in the order written
  std::vector<const Statement*> idle;  // whose macros matched nothing
};

// The tensors that macros match. With no left side, the right side drives the placeholders.
struct Sides {
  const TensorMap* left = nullptr;
  const TensorMap* right = nullptr;
  // The left side may be incomplete, so any of a statement's inputs drives it, not just the first.
  bool partial = false;
  // The right side may be incomplete, so a star there may match nothing.
  bool partial_right = false;
  // Nor need a star on the left match anything in one of these names, or if it makes only these.
  std::function<bool(const std::string&)> may_be_absent;
};

absl::StatusOr<Expansion> Expand(const Program& program, const Sides& sides, Budget& budget);

// Finds a statement that could assign a name, whatever tensors there are.
class Writers {
 public:
  explicit Writers(const Program& program);
  // Null if there is none.
  absl::StatusOr<const Statement*> Of(const std::string& name, Budget& budget) const;

 private:
  std::map<std::string, const Statement*> plain_;
  std::multimap<std::string, std::pair<std::string, const Statement*>> patterns_;  // by prefix
};

}  // namespace lockstep::aoa
