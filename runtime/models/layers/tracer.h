// A trace: named values of the forward pass, hashed for each token.
//
// clients/python/lockstep/torch/layers/ names the same values. So a layer may
// name only what the trainer has too, and what does not depend on where a chunk begins.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/device.h"
#include "runtime/cache/batch.h"
#include "runtime/cache/kv_cache.h"
#include "runtime/models/layers/traced_value.h"
#include "runtime/parallel/all_gather.h"

namespace lockstep {

// Traces some tokens of one step. It reads each value back as soon as it is named, and waits for
// the device to do so, which no graph can. A fault of the device is left for the step to report.
//
// Only the first rank of a tensor-parallel group gets the true hashes of values that are split.
class Tracer {
 public:
  static constexpr size_t kWindowBytes = 256 << 10;

  struct Place {
    Device& device;
    TensorGroup group;
    void* window = nullptr;  // on the device: shares of values travel through it
  };

  // `rows` are the tokens' places in the batch. All of it must outlive the tracer.
  Tracer(const Place& place, int layers, const Batch& batch, std::span<const int32_t> rows,
         std::vector<TracedValue>& values)
      : place_(place), layers_(layers), batch_(batch), rows_(rows), values_(values) {}

  // Names have no prefix at first, then "layers.0.attn.", "layers.0.mlp." and so on, then "head.".
  void NextScope();

  // A row for each token of the batch, with this rank's share of the `columns`. Positions before
  // `first_position` have no such value.
  void Add(std::string_view name, const Matrix& value, const Partition& columns,
           int first_position = 0);
  // What the tokens have written to a column. A compressed entry belongs to its last token.
  void Add(std::string_view name, const KvCache& cache, ColumnId id, const Partition& columns);
  // A value that is made a few tokens at a time. `make(rows)` gives a row for each of those.
  void Add(std::string_view name, int at_once,
           const std::function<Matrix(std::span<const int32_t>)>& make);

 private:
  std::vector<uint64_t>& Begin(std::string_view name);
  // Appends the hash of each of those rows of `matrix`. kNoRow stands for no bytes.
  void Hash(const Matrix& matrix, const Partition& columns, std::span<const int32_t> rows,
            std::vector<uint64_t>& hashes);
  // Leaves them side by side in `bytes_`.
  void Read(const Matrix& matrix, std::span<const int32_t> rows);
  // Widens those rows from this rank's share of the columns to all of them.
  void Gather(const Partition& columns, size_t rows, size_t element_bytes);
  // Moves bytes from a rank of the group to its first.
  void Fetch(int tp_rank, std::span<std::byte> bytes);

  const Place place_;
  const int layers_;
  const Batch& batch_;
  const std::span<const int32_t> rows_;
  std::vector<TracedValue>& values_;
  int scopes_ = 0;  // that it has entered
  std::string prefix_;
  std::vector<std::byte> bytes_;
};

}  // namespace lockstep
