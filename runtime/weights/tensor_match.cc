#include "runtime/weights/tensor_match.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "runtime/spec/tensor_names.h"

namespace lockstep {
namespace {

using enum StoredType;

constexpr const char* kFloats = "BF16, F16 or F32";

bool IsAmong(const StoredTensor& tensor, std::initializer_list<StoredType> types) {
  const std::optional<StoredType> type = ParseStoredType(tensor.dtype);
  return type && std::ranges::count(types, *type) > 0;
}

bool IsFloat(const StoredTensor& tensor) { return IsAmong(tensor, {kBf16, kF16, kF32}); }

std::string WrongType(const StoredTensor& tensor, const std::string& expected) {
  return absl::StrCat("type ", absl::CHexEscape(tensor.dtype), ", expected ", expected);
}

// Like the others of its kind, it is empty if there is none.
std::string ShapeProblem(const StoredTensor& tensor, const std::vector<Extent>& shape) {
  const auto [stored, expected] = std::ranges::mismatch(tensor.shape, shape, {}, {}, &Extent::size);
  if (stored == tensor.shape.end() && expected == shape.end()) return "";
  const bool same_rank = tensor.shape.size() == shape.size();
  return absl::StrFormat("shape [%s], expected %s%s", absl::StrJoin(tensor.shape, ", "),
                         ShapeText(shape),
                         same_rank ? absl::StrCat(" (", expected->origin, " in config.json)") : "");
}

std::string TypeProblem(const std::string& name, const StoredTensor& tensor, const Slot& slot) {
  if (slot.role == Slot::Role::kExpertIds) {
    return IsAmong(tensor, {kI32, kI64}) ? "" : WrongType(tensor, "I32 or I64");
  }
  if (slot.floats_are_transposed && name.ends_with(TensorNames::kBlocks) == IsFloat(tensor)) {
    return WrongType(tensor, IsFloat(tensor) ? "U8" : kFloats);
  }
  if (IsFloat(tensor)) {
    if (!slot.kept_quantized()) return "";
    return absl::StrCat("type ", tensor.dtype,
                        ", but it is kept quantised, as config.json has it; start the daemon with "
                        "--dequantize to take weights that are not");
  }
  if (!slot.stored.enabled()) {
    const bool undeclared = slot.role == Slot::Role::kMatrix && IsAmong(tensor, {kE4m3, kI8, kU8});
    return WrongType(tensor, kFloats) +
           (undeclared ? " (config.json has no quantization_config)" : "");
  }
  const bool mxfp4 = slot.stored.encoding == Encoding::kE2m1;
  if (mxfp4 ? IsAmong(tensor, {kI8, kU8}) : IsAmong(tensor, {kE4m3})) return "";
  return WrongType(
      tensor, absl::StrCat(mxfp4 ? "I8 or U8" : "F8_E4M3", " where it is quantised (",
                           slot.is_expert && !slot.floats_are_transposed ? "expert_dtype and " : "",
                           "quantization_config in config.json)"));
}

std::string ScaleTypeProblem(const StoredTensor& scales, Encoding encoding) {
  if (IsAmong(scales, {kE8m0, kU8})) return "";
  if (encoding == Encoding::kE2m1) return WrongType(scales, "F8_E8M0 or U8");
  return IsFloat(scales) ? "" : WrongType(scales, absl::StrCat("F8_E8M0, U8, ", kFloats));
}

// Tools disagree on whether a block may span the end of the gate and the start of the up.
std::string FusionProblem(const TensorEntry& entry, const Slot& slot) {
  const int block = slot.stored.block_rows;
  if (entry.shape.size() < 3 || entry.shape[1].size == slot.rows) return "";
  if (slot.rows < block || slot.rows % block == 0) return "";
  return absl::StrFormat(
      "its halves of %d rows are not whole blocks of %d; give each expert's tensors apart",
      slot.rows, block);
}

// transformers' and compressed-tensors' spellings, DeepSeek-V4's and gpt-oss's.
std::vector<std::string> ScaleNames(absl::string_view name) {
  if (absl::ConsumeSuffix(&name, TensorNames::kBlocks)) {
    return {absl::StrCat(name, TensorNames::kBlockScales)};
  }
  std::vector<std::string> names = {absl::StrCat(name, "_scale_inv"), absl::StrCat(name, "_scale")};
  if (absl::ConsumeSuffix(&name, ".weight")) names.push_back(absl::StrCat(name, ".scale"));
  return names;
}

}  // namespace

std::string WithoutWrappers(const std::string& name) {
  const std::string plain =
      absl::StrReplaceAll(name, {{"_orig_mod.", ""}, {"_checkpoint_wrapped_module.", ""}});
  return std::string(absl::StripPrefix(plain, "module."));
}

std::string ShapeText(const std::vector<Extent>& shape) {
  const auto size = [](std::string* out, const Extent& e) { absl::StrAppend(out, e.size); };
  return absl::StrCat("[", absl::StrJoin(shape, ", ", size), "]");
}

QuantizedForm QuantizedFormOf(const std::string& name, const TensorTable& table) {
  const TensorEntry& entry = table.entries.at(name);
  const Slot& slot = table.slots[entry.slots[0]];
  if (slot.floats_are_transposed) {
    const Extent blocks{slot.cols / kMxBlock, absl::StrCat(entry.shape[1].origin, " / ", kMxBlock)};
    return {{entry.shape[0], entry.shape[2], blocks, {kMxBlock / 2, "quantization_config"}},
            {entry.shape[0], entry.shape[2], blocks},
            slot.name + TensorNames::kBlockScales};
  }
  const bool hub_v4 = name.starts_with("layers.") && name.ends_with(".weight");
  QuantizedForm form{entry.shape, entry.shape,
                     hub_v4 ? ScaleNames(name).back() : name + table.scale_suffix};
  if (slot.stored.encoding == Encoding::kE2m1) {
    form.codes.back() = {slot.cols / 2, entry.shape.back().origin + " / 2"};
  }
  Extent& rows = form.scales[form.scales.size() - 2];
  rows = {rows.size / slot.rows * slot.stored.ScaleRows(slot.rows), "quantization_config"};
  form.scales.back() = {slot.stored.ScaleCols(slot.cols), rows.origin};
  return form;
}

std::optional<std::string> OwnerOfScales(const std::string& name, const TensorTable& table) {
  for (const auto& [suffix, ending] : {std::pair("_scale_inv", ""),
                                       {"_scale", ""},
                                       {".scale", ".weight"},
                                       {TensorNames::kBlockScales, TensorNames::kBlocks}}) {
    absl::string_view stem = name;
    if (!absl::ConsumeSuffix(&stem, suffix)) continue;
    std::string owner = absl::StrCat(stem, ending);
    const auto entry = table.entries.find(WithoutWrappers(owner));
    if (entry != table.entries.end() && table.slots[entry->second.slots[0]].stored.enabled()) {
      return owner;
    }
  }
  return std::nullopt;
}

std::optional<TensorMatch> MatchTensor(const TensorMap& given, const std::string& name,
                                       const TensorTable& table, TensorProblems& problems) {
  const StoredTensor& tensor = given.at(name);
  const std::string plain = WithoutWrappers(name);
  const TensorEntry& entry = table.entries.at(plain);
  const Slot& slot = table.slots[entry.slots[0]];
  const auto fails = [&](const std::string& which, const std::string& problem) {
    if (!problem.empty()) problems.Add(which, problem);
    return problems.Has(which);
  };
  if (fails(name, TypeProblem(name, tensor, slot))) return std::nullopt;
  TensorMatch match{.type = ParseStoredType(tensor.dtype).value_or(kBf16)};

  std::vector<std::string> scale_names;
  if (slot.stored.enabled()) scale_names = ScaleNames(name);
  std::erase_if(scale_names, [&](const std::string& other) { return !given.contains(other); });
  if (!HoldsCodes(match.type)) {
    for (const std::string& stray : scale_names) {
      problems.Add(stray, "scales for a tensor that is not quantised");
    }
    return fails(name, ShapeProblem(tensor, entry.shape)) ? std::nullopt : std::optional(match);
  }

  const QuantizedForm form = QuantizedFormOf(plain, table);
  if (fails(name, ShapeProblem(tensor, form.codes)) || fails(name, FusionProblem(entry, slot))) {
    return std::nullopt;
  }
  if (scale_names.size() != 1) {
    problems.Add(scale_names.empty() ? form.scale_name : scale_names[1],
                 scale_names.empty() ? "missing; a quantised tensor and its scales come together"
                                     : "the tensor has scales under another name too");
    return std::nullopt;
  }
  match.scales = &given.at(scale_names[0]);
  if (fails(scale_names[0], ScaleTypeProblem(*match.scales, slot.stored.encoding)) ||
      fails(scale_names[0], ShapeProblem(*match.scales, form.scales))) {
    return std::nullopt;
  }
  match.scale_type = ParseStoredType(match.scales->dtype).value_or(kF32);
  return match;
}

}  // namespace lockstep
