// Matches a source's tensors with the model's, before anything is written.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "loaders/tensor_problems.h"
#include "loaders/tensor_source.h"
#include "runtime/weights/weight_store.h"

namespace lockstep {

// Which stored bytes fill which slot.
struct LoadPlan {
  using Place = std::pair<int, int64_t>;  // ascends through the source

  // Part of a tensor.
  struct Range {
    StoredType type = StoredType::kBf16;
    const StoredTensor* tensor = nullptr;
    int64_t offset = 0;
    int64_t bytes = 0;

    Place place() const { return {tensor->shard, tensor->file_offset + offset}; }
  };

  struct Read {
    int slot = 0;
    const std::string* name = nullptr;
    Range values;
    Range scales;          // of no tensor, unless the values are codes
    bool repeats = false;  // an earlier read has filled the slot, and this one must agree
    std::optional<uint64_t> checksum;  // of both ranges, if Scan has read them

    bool quantized() const { return scales.tensor != nullptr; }
    bool scales_follow() const { return quantized() && values.place() < scales.place(); }
    const Range& earlier() const { return scales_follow() ? values : scales; }
    const Range& later() const { return scales_follow() ? scales : values; }
  };

  std::vector<Read> reads;  // in the source's order
  int skipped = 0;  // tensors of layers past the last, such as an MTP head that is not served
};

// Whether two ranges of one size hold the same bytes, or nothing if the host must read them to see.
using CompareRanges = std::function<std::optional<absl::StatusOr<bool>>(const LoadPlan::Range&,
                                                                        const LoadPlan::Range&)>;

// Such tensors are skipped, unless they belong to an MTP head that is served.
bool IsPastTheLastLayer(absl::string_view name, size_t layers);

// Lists, after the `problems` that the caller has found, every tensor that is misshapen, unknown,
// of an unsupported type, given twice, parted from its scales, or missing where that is not
// allowed. Those of an MTP head may always be missing. Two tensors may hold one weight if they are
// equal; in a sequential source, only tied embeddings may. The plan points into `source`.
absl::StatusOr<LoadPlan> PlanLoad(const TensorSource& source, const TensorTable& table,
                                  bool allow_missing, TensorProblems problems = {},
                                  const CompareRanges& compare = nullptr);

// Lists the tensors of a served MTP head that the plan does not fill.
absl::Status CheckThatMtpIsFilled(const LoadPlan& plan, const TensorTable& table);

}  // namespace lockstep
