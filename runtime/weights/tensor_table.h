// Where each tensor that a checkpoint may hold belongs on the device.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernels/views.h"
#include "runtime/parallel/partition.h"
#include "runtime/weights/stored_type.h"

namespace lockstep {

// A run of rows with one home. The model is loaded when every slot has been written.
struct Slot {
  enum class Role : uint8_t { kMatrix, kNorm, kArray, kRouter, kExpertIds };
  static constexpr int kEveryRank = -1;

  // In units, which are a matrix's rows or an array's elements.
  struct Run {
    int length = 0;
    int first = 0;  // where the first such run goes; the later ones follow it
    Weight weight;  // if it has columns, in place of the slot's
  };
  using Runs = std::vector<Run>;

  std::string name;  // of the tensor that usually holds it
  Role role = Role::kMatrix;
  int rows = 0;
  int cols = 0;
  DType rounding = DType::kBf16;

  // A kMatrix lives in a packed weight. The others live in an array of floats, or of int32 for
  // kExpertIds. Places in either count as if this rank had all of it.
  Weight weight;
  int group = 0;
  int first_row = 0;   // or element
  int group_rows = 0;  // If it is not 0, so many rows go to each group in turn.
  // If it has groups, each takes its `cols` rows of the slot, transposed, before the same group of
  // `weight` takes its own.
  Weight transposed;
  void* array = nullptr;

  Partition partition;  // of those places, among a tensor-parallel group

  // Names it in the weight hash, the same in every family and layout.
  std::string canonical_name = name;
  bool is_expert = false;  // a matrix of a routed expert
  int rank = kEveryRank;   // that holds it; on the others it has no home
  Quantization stored;     // how it is given, if it is given quantised
  // For a tensor that interleaves several things: its units go to these, round after round.
  Runs runs;
  bool floats_are_transposed = false;  // Unless it is quantised, it is given as [cols, rows].
  bool zero_centered = false;          // The array holds 1 + each value.

  // The units in one round of the runs.
  int round() const {
    int units = 0;
    for (const Run& run : runs) units += run.length;
    return runs.empty() ? 1 : units;
  }
  int units() const { return role == Role::kMatrix ? rows : rows * cols; }
  // Whether a rank needs only some of its rows. Arrays are small, and each rank reads them whole.
  bool is_split() const { return role == Role::kMatrix && partition.splits(); }
  const Weight& WeightOf(const Run& run) const { return run.weight.cols > 0 ? run.weight : weight; }
  bool IsTransposed(StoredType type) const { return floats_are_transposed && !HoldsCodes(type); }
  int64_t size() const { return int64_t{rows} * cols; }
  bool kept_quantized() const { return weight.quantization.enabled(); }
  int64_t RowBytes(StoredType type) const {
    return HoldsCodes(type) ? stored.CodeBytes(cols) : int64_t{cols} * SizeOf(type);
  }
  int64_t scale_count() const { return int64_t{stored.ScaleRows(rows)} * stored.ScaleCols(cols); }
};

struct Extent {
  int size = 0;
  std::string origin;  // in config.json
};

// A tensor's bytes are its slots, one after another. Where a tensor has several names or layouts,
// their entries share slots.
struct TensorEntry {
  std::vector<Extent> shape;
  std::vector<int> slots;
};

// The tensors of an MTP head that is served. No result depends on them, so an update may leave them
// out, and the weight hash does.
struct MtpTensors {
  std::string prefix;     // of their names
  int first_slot = 0;     // They have the last slots,
  size_t first_byte = 0;  // and the end of the weights' memory.
};

struct TensorTable {
  std::vector<Slot> slots;
  std::map<std::string, TensorEntry, std::less<>> entries;
  std::vector<std::string> unused;  // prefixes of tensors that may be given, and are passed over
  std::string scale_suffix;         // as in QuantizationConfig
  int layers = 0;
  int experts = 0;  // of an MoE layer
  std::optional<MtpTensors> mtp;

  // How many slots the model has without its MTP head.
  int target_slots() const { return mtp ? mtp->first_slot : static_cast<int>(slots.size()); }
  bool IsUnused(const std::string& name) const {
    return std::ranges::any_of(unused,
                               [&](const auto& prefix) { return name.starts_with(prefix); });
  }
};

}  // namespace lockstep
