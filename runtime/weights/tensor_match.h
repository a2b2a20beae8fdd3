// Whether a given tensor, with its scales if it is quantised, is what the model takes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "loaders/tensor_problems.h"
#include "loaders/tensor_source.h"
#include "runtime/weights/tensor_table.h"

namespace lockstep {

struct TensorMatch {
  StoredType type = StoredType::kBf16;
  const StoredTensor* scales = nullptr;  // null unless it is quantised
  StoredType scale_type = StoredType::kF32;
};

// Removes what DDP, torch.compile and torch's checkpoint wrapper add to a state_dict's names.
std::string WithoutWrappers(const std::string& name);

// `name` is in `given`, and without wrappers in the table. If there is no match, there is an entry
// in `problems`.
std::optional<TensorMatch> MatchTensor(const TensorMap& given, const std::string& name,
                                       const TensorTable& table, TensorProblems& problems);

// The tensor of the table whose scales would have that name, if there is one.
std::optional<std::string> OwnerOfScales(const std::string& name, const TensorTable& table);

// For a tensor of the table that may be quantised: how a checkpoint usually holds it then.
struct QuantizedForm {
  std::vector<Extent> codes;
  std::vector<Extent> scales;
  std::string scale_name;
};
QuantizedForm QuantizedFormOf(const std::string& name, const TensorTable& table);

// Such as "[64, 2048]".
std::string ShapeText(const std::vector<Extent>& shape);

}  // namespace lockstep
