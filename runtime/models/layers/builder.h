// What the layers of a model declare: their tensors, cache columns, memory, GEMMs and shapes.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/device.h"
#include "kernels/tuning.h"
#include "runtime/cache/cache_spec.h"
#include "runtime/parallel/all_gather.h"
#include "runtime/spec/rounding_plan.h"
#include "runtime/weights/table_builder.h"

namespace lockstep {

// The most that one step can have.
struct Capacity {
  int tokens = 0;
  int logit_rows = 0;
  int positions = 0;
  std::optional<int> exchanged_rows;  // that this rank's experts get from all ranks, if they do
};

struct Declaration {
  // A size that the ops must accept, by its key in config.json.
  struct Width {
    Extent extent;
    int ShapeLimits::* most = nullptr;
  };

  TensorTable tensors;
  CacheSpec cache;
  std::map<GemmShape, ModelGemms> gemms;
  std::vector<Width> widths;
  std::vector<int> head_dims;  // of GQA
  // The query heads, KV heads and head size for Device::PlanAttention, if some layer takes a plan.
  std::optional<std::tuple<int, int, int>> planned_heads;

  // Refuses a size that the device's ops do not take.
  absl::Status CheckShapes(const Device& device) const;
};

// Memory comes from three arenas, of which any may have none and just measure.
class Builder {
 public:
  struct Memory {
    Arena& weights;
    Arena& activations;  // They last through a step.
    Arena& scratch;      // Sublayers overlay it, so it lasts until the next one runs.
  };

  // The references must outlive it.
  Builder(const ModelSpec& spec, const RoundingPlan& rounding, const TensorGroup& group,
          const WeightPacker& packer, Capacity capacity, Memory memory)
      : spec(spec),
        rounding(rounding),
        group(group),
        capacity(capacity),
        memory(memory),
        tensors(rounding.activations, packer, memory.weights) {}

  // Scratch with a row for every token.
  Matrix Rows(int cols) { return Rows(cols, rounding.activations); }
  Matrix Rows(int cols, DType dtype) { return memory.scratch.Rows(capacity.tokens, cols, dtype); }

  // Divides outputs that need not stay together among the tensor-parallel group.
  Partition Split(int outputs) const { return Partition::Even(outputs, layout); }
  // For a matrix with a row for every token, and these columns.
  ColumnGather Gather(const Partition& columns) {
    const Matrix largest =
        Matrix::Dense(nullptr, rounding.activations, capacity.tokens, columns.size());
    return {group, columns, largest, memory.scratch};
  }

  // An array that several layers share through a step. The first to name it gives its size.
  int32_t* SharedArray(const std::string& name, int64_t count);
  // The experts that a batch chooses: [MoE layers, its tokens, top_k].
  int32_t* Routes() {
    return SharedArray("routes", int64_t{capacity.tokens} * spec.routes().per_token());
  }

  // It must be a multiple of ShapeLimits::width_multiple, and within `most` if that is given.
  Extent Width(const Extent& extent, int ShapeLimits::* most = nullptr);

  const ModelSpec& spec;
  const RoundingPlan& rounding;
  const TensorGroup group;
  const ParallelLayout& layout = group.layout;
  const Capacity capacity;
  const Memory memory;
  const Extent hidden{spec.hidden_size, "hidden_size"};
  const Extent vocab{spec.vocab_size, "vocab_size"};

  TableBuilder tensors;
  // Whether anyone reads the table. If not, the many slots of the experts are left out of it.
  bool lists_tensors = false;
  std::vector<float*> rope_tables;  // as in ModelSpec::ropes
  Declaration declared;             // but for its tensors

 private:
  std::map<std::string, std::pair<int32_t*, int64_t>> shared_arrays_;
};

}  // namespace lockstep
