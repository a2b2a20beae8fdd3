#include "runtime/weights/table_builder.h"

namespace lockstep {
namespace {

int TotalRows(const std::vector<TableBuilder::Part>& parts) {
  int rows = 0;
  for (const TableBuilder::Part& part : parts) rows += part.rows.size;
  return rows;
}

}  // namespace

Weight TableBuilder::Dense(const std::string& module, const Extent& rows, const Extent& cols) {
  return Stacked({{module, rows}}, cols);
}

const float* TableBuilder::Norm(const std::string& module, const Extent& size) {
  return Array(module + ".weight", Slot::Role::kNorm, {size}, dtype_);
}

const float* TableBuilder::Bias(const std::string& module, const Extent& size) {
  return StackedBias({{module, size}});
}

Weight TableBuilder::Stacked(const std::vector<Part>& parts, const Extent& cols) {
  const Weight weight = NewWeight(1, TotalRows(parts), cols.size);
  int row = 0;
  for (const auto& [module, rows] : parts) {
    Add({rows, cols}, MatrixSlot(module + ".weight", weight, 0, row, rows.size));
    row += rows.size;
  }
  return weight;
}

const float* TableBuilder::StackedBias(const std::vector<Part>& parts) {
  auto* const bias = arena_.Array<float>(TotalRows(parts));
  float* next = bias;
  for (const auto& [module, rows] : parts) {
    Add({rows}, {.name = module + ".bias",
                 .role = Slot::Role::kArray,
                 .rows = 1,
                 .cols = rows.size,
                 .rounding = dtype_,
                 .array = next});
    if (next != nullptr) next += rows.size;
  }
  return bias;
}

const float* TableBuilder::Fp32(const std::string& name, const std::vector<Extent>& shape) {
  return Array(name, Slot::Role::kArray, shape, DType::kF32);
}

const float* TableBuilder::Array(const std::string& name, Slot::Role role,
                                 const std::vector<Extent>& shape, DType rounding) {
  const Slot slot = ArraySlot(name, role, shape, rounding);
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
                              int first_row, int rows) {
  return {name, Slot::Role::kMatrix, rows, weight.cols, weight.dtype, weight, group, first_row};
}

Slot TableBuilder::ArraySlot(const std::string& name, Slot::Role role,
                             const std::vector<Extent>& shape, DType rounding) {
  Slot slot{.name = name,
            .role = role,
            .rows = shape.size() == 2 ? shape[0].size : 1,
            .cols = shape.back().size,
            .rounding = rounding};
  slot.array = arena_.Array<float>(slot.size());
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
