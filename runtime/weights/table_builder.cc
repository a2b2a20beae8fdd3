#include "runtime/weights/table_builder.h"

namespace lockstep {
namespace {

int TotalRows(const std::vector<TableBuilder::Part>& parts) {
  int rows = 0;
  for (const TableBuilder::Part& part : parts) rows += part.rows.size;
  return rows;
}

}  // namespace

Weight TableBuilder::Dense(const std::string& module, const Extent& rows, const Extent& cols,
                           const Partition& partition) {
  return Stacked({{module, rows}}, cols, partition);
}

const float* TableBuilder::Norm(const std::string& module, const Extent& size, NormForm form) {
  Slot slot = ArraySlot(module + ".weight", Slot::Role::kNorm, {size}, dtype_);
  slot.zero_centered = form == NormForm::kZeroCentered;
  return AddArray({size}, slot);
}

const float* TableBuilder::Bias(const std::string& module, const Extent& size,
                                const Partition& partition) {
  return StackedBias({{module, size}}, partition);
}

Weight TableBuilder::Stacked(const std::vector<Part>& parts, const Extent& cols,
                             const Partition& partition) {
  const Weight weight = NewWeight(1, partition.Own(TotalRows(parts)), cols.size);
  int row = 0;
  for (const auto& [module, rows, runs] : parts) {
    Slot slot = MatrixSlot(module + ".weight", weight, 0, row, rows.size, partition);
    slot.runs = runs;
    Add({rows, cols}, slot);
    row += rows.size;
  }
  return weight;
}

const float* TableBuilder::StackedBias(const std::vector<Part>& parts, const Partition& partition) {
  auto* const bias = arena_.Array<float>(partition.Own(TotalRows(parts)));
  int first = 0;
  for (const auto& [module, rows, runs] : parts) {
    Add({rows}, {.name = module + ".bias",
                 .role = Slot::Role::kArray,
                 .rows = 1,
                 .cols = rows.size,
                 .rounding = dtype_,
                 .first_row = first,
                 .array = bias,
                 .partition = partition,
                 .runs = runs});
    first += rows.size;
  }
  return bias;
}

const float* TableBuilder::Rounded(const std::string& name, const std::vector<Extent>& shape,
                                   const Partition& partition, const Slot::Runs& runs) {
  Slot slot = ArraySlot(name, Slot::Role::kArray, shape, dtype_, partition);
  slot.runs = runs;
  return AddArray(shape, slot);
}

const float* TableBuilder::Fp32(const std::string& name, const std::vector<Extent>& shape,
                                const Partition& partition, Slot::Role role) {
  return AddArray(shape, ArraySlot(name, role, shape, DType::kF32, partition));
}

const float* TableBuilder::AddArray(const std::vector<Extent>& shape, const Slot& slot) {
  Add(shape, slot);
  return static_cast<float*>(slot.array);
}

Weight TableBuilder::NewWeight(int groups, int rows, int cols, Quantization quantization) {
  const int64_t stride = quantization.enabled() ? packer_.QuantizedSize(rows, cols, quantization)
                                                : packer_.PackedSize(rows, cols);
  void* data = arena_.Bytes(groups * stride * SizeOf(dtype_));
  return {data, dtype_, groups, rows, cols, stride, /*packed=*/true, quantization};
}

Slot TableBuilder::MatrixSlot(const std::string& name, const Weight& weight, int group,
                              int first_row, int rows, const Partition& partition) {
  Slot slot{name, Slot::Role::kMatrix, rows, weight.cols, weight.dtype, weight, group, first_row};
  slot.partition = partition;
  return slot;
}

Slot TableBuilder::ArraySlot(const std::string& name, Slot::Role role,
                             const std::vector<Extent>& shape, DType rounding,
                             const Partition& partition) {
  Slot slot{.name = name, .role = role, .rows = 1, .cols = shape.back().size, .rounding = rounding};
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) slot.rows *= shape[axis].size;
  slot.array = arena_.Array<float>(partition.splits() ? partition.Own(slot.units()) : slot.size());
  slot.partition = partition;
  return slot;
}

int TableBuilder::Keep(const Slot& slot) {
  table_.slots.push_back(slot);
  return static_cast<int>(table_.slots.size()) - 1;
}

int TableBuilder::Add(const std::vector<Extent>& shape, const Slot& slot) {
  const int index = Keep(slot);
  table_.entries[slot.name] = {shape, {index}};
  return index;
}

void TableBuilder::Name(const std::string& prefix, const std::vector<std::string>& names,
                        const TensorEntry& entry) {
  for (const std::string& name : names) table_.entries[prefix + name] = entry;
}

void TableBuilder::Tie(const std::string& name, const std::string& other) {
  table_.entries[name] = table_.entries.at(other);
}

TensorTable TableBuilder::Finish(const ModelSpec& spec) {
  const QuantizationConfig& quantization = spec.quantization;
  table_.scale_suffix = quantization.scale_suffix;
  table_.layers = spec.num_layers();
  table_.experts = spec.routes().experts;
  for (const std::string& module : spec.names.unused) LeaveUnused(module);
  for (Slot& slot : table_.slots) {
    if (slot.role != Slot::Role::kMatrix && slot.role != Slot::Role::kRouter) continue;
    slot.stored =
        ForWidth(slot.is_expert ? quantization.experts : quantization.matrices, slot.cols);
  }
  if (!spec.names.renames.empty()) {
    for (Slot& slot : table_.slots) slot.name = spec.names.Original(slot.name);
    for (const auto& [name, entry] : std::map(table_.entries)) {
      for (const std::string& alias : spec.names.Aliases(name)) table_.entries[alias] = entry;
    }
  }
  return std::move(table_);
}

}  // namespace lockstep
