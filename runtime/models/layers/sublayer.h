// The mixer or the FFN of one layer. Each type in LayerSpec has an implementation in this folder.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "runtime/cache/batch.h"
#include "runtime/cache/kv_cache.h"
#include "runtime/models/layers/builder.h"
#include "runtime/models/layers/tracer.h"
#include "runtime/parallel/expert_exchange.h"

namespace lockstep {

// What a sublayer adds to the residual stream, as in AddNormArgs. It may lie in scratch.
struct SublayerResult {
  Matrix dense;
  CombineArgs routed;
};

// What one step runs with. Its methods take a column that some layer has declared.
struct Pass {
  Ops& ops;
  const DeviceBatch& batch;
  const KvCache& cache;
  ExpertExchange* exchange = nullptr;  // null if all experts are on this rank
  Tracer* tracer = nullptr;            // null unless some token of the step is traced

  const DeviceBatch::Group& inputs(ColumnId id) const { return batch.groups[id.group]; }

  PagedRows Paged(ColumnId id) const {
    const KvCache::Column& column = cache[id];
    return {column.rows, inputs(id).block_table.data, column.ratio, column.tokens_per_row};
  }

  RecurrentBatch Recurrences(ColumnId id) const {
    const DeviceBatch::Group& group = inputs(id);
    return {group.recurrences.data, group.recurrences.size, group.slots.data, batch.waves,
            batch.max_recurrent_tokens};
  }

  // Writes a row for each token, and then makes the batch's copies.
  void Store(ColumnId id, const Matrix& rows) const {
    ops.CopyRows(
        {.count = rows.rows, .from = rows, .to = cache[id].rows, .to_rows = inputs(id).slots.data});
    CopyBlocks(id);
  }

  void CopyBlocks(ColumnId id) const {
    const auto& [from, to] = std::tie(inputs(id).copy_from, inputs(id).copy_to);
    if (to.size > 0) ops.CopyRows({to.size, cache[id].rows, from.data, cache[id].rows, to.data});
  }

  // The values that follow belong to the next sublayer, or to the head.
  void NextScope() const {
    if (tracer != nullptr) tracer->NextScope();
  }
  // Each names a value for a trace, as Tracer::Add does.
  void Trace(std::string_view name, const Matrix& value, int first_position = 0) const {
    if (tracer != nullptr) tracer->Add(name, value, {}, first_position);
  }
  void Trace(std::string_view name, const Matrix& share, const Partition& columns) const {
    if (tracer != nullptr) tracer->Add(name, share, columns);
  }
  void Trace(std::string_view name, ColumnId id, const Partition& columns = {}) const {
    if (tracer != nullptr) tracer->Add(name, cache, id, columns);
  }
  // A fused op never stores this sum, so it is made once more, in `room`.
  void Trace(std::string_view name, const SublayerResult& result, const Matrix& room,
             const Partition& columns = {}) const {
    if (tracer == nullptr) return;
    tracer->Add(name, room.cols > 0 ? ops.SublayerResult(result.dense, result.routed, room) : room,
                columns);
  }
  // An array of fp32 or int32, with `width` elements for each token.
  void Trace(std::string_view name, void* array, int width, int first_position = 0) const {
    Trace(name, Matrix::Dense(array, DType::kF32, batch.tokens(), width), first_position);
  }
};

class Sublayer {
 public:
  using Result = SublayerResult;

  virtual ~Sublayer() = default;

  // Takes the tensors, cache columns and memory of layer `index`, in place of any that it had.
  // The index is as in ModelSpec::layer.
  virtual void Declare(Builder& builder, int index) = 0;

  // Layers run in order. `out` has the shape of `x`, and is room for a dense result. A mixer writes
  // new keys to the cache and reads them from there, so where a chunk begins cannot matter.
  virtual Result Run(const Pass& pass, const Matrix& x, const Matrix& out) const = 0;
};

std::unique_ptr<Sublayer> MakeSublayer(const Gqa& spec);
std::unique_ptr<Sublayer> MakeSublayer(const Mla& spec);
std::unique_ptr<Sublayer> MakeSublayer(const CompressedAttention& spec);
std::unique_ptr<Sublayer> MakeSublayer(const GatedDeltaNet& spec);
std::unique_ptr<Sublayer> MakeSublayer(const Mlp& spec);
std::unique_ptr<Sublayer> MakeSublayer(const Moe& spec);

}  // namespace lockstep
