#include "runtime/executor/dry_run.h"

#include <algorithm>
#include <map>
#include <span>

#include "absl/strings/str_split.h"
#include "loaders/folded_names.h"
#include "runtime/executor/layouts.h"
#include "runtime/weights/tensor_match.h"

namespace lockstep {
namespace {

using Row = std::vector<std::string>;

std::string Columns(const std::vector<Row>& rows) {
  std::vector<int> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max<int>(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppendFormat(&text, "  %-*s", i + 1 < row.size() ? widths[i] : 0, row[i]);
    }
    text += '\n';
  }
  return text;
}

std::string Size(int64_t bytes) {
  return absl::StrFormat("%9.3f GB", static_cast<double>(bytes) * 1e-9);
}

std::string TypeOf(const Slot& slot) {
  if (slot.role == Slot::Role::kExpertIds) return "I64";
  return slot.rounding == DType::kBf16 ? "BF16" : "F32";
}

// Each tensor under its usual name.
std::string ListTensors(const TensorTable& table) {
  FoldedNames folded;
  std::set<std::string_view> listed;
  const auto add = [&](const std::string& name, const std::vector<Extent>& shape,
                       const std::string& type) {
    folded.Add(name, absl::StrCat(ShapeText(shape), "\t", type));
  };
  for (const Slot& slot : table.slots) {
    if (!listed.insert(slot.name).second) continue;
    if (slot.kept_quantized()) {
      const QuantizedForm form = QuantizedFormOf(slot.name, table);
      const bool mxfp4 = slot.stored.encoding == Encoding::kE2m1;
      const bool blocks = slot.floats_are_transposed;
      add(blocks ? slot.name + TensorNames::kBlocks : slot.name, form.codes,
          blocks  ? "U8"
          : mxfp4 ? "I8"
                  : "F8_E4M3");
      add(form.scale_name, form.scales, blocks ? "U8" : mxfp4 ? "F8_E8M0" : "F32");
    } else {
      add(slot.name, table.entries.at(slot.name).shape,
          TypeOf(slot) + (slot.stored.enabled() ? " *" : ""));
    }
  }
  std::vector<Row> rows;
  for (const FoldedNames::Group& group : folded.groups()) {
    rows.push_back(absl::StrSplit(absl::StrCat(group.Name(), "\t", group.note), '\t'));
  }
  return Columns(rows);
}

std::string CountParameters(std::span<const Slot> slots) {
  int64_t count = 0;
  for (const Slot& slot : slots) {
    if (slot.role != Slot::Role::kExpertIds) count += slot.size();
  }
  return absl::StrFormat("%d parameters (%.1f billion)", count, static_cast<double>(count) * 1e-9);
}

std::string DescribeModel(const ModelSpec& spec, const TensorTable& table) {
  const std::span slots(table.slots);
  std::string text = absl::StrFormat("%s: %d layers, %s", spec.model_type, spec.num_layers(),
                                     CountParameters(slots.first(table.target_slots())));
  if (table.mtp) {
    absl::StrAppend(&text, ", and an MTP head of ",
                    CountParameters(slots.subspan(table.target_slots())));
  }
  absl::StrAppend(&text, "\n\nTensors, with the types that they are served in\n",
                  ListTensors(table));
  const QuantizationConfig& quantization = spec.quantization;
  if (quantization.matrices.enabled()) {
    absl::StrAppend(&text,
                    "  * It may come quantised, with its scales: ", NameOf(quantization.matrices));
    if (quantization.experts != quantization.matrices) {
      absl::StrAppend(&text, ", or ", NameOf(quantization.experts), " for a routed expert");
    }
    text += ".\n";
  } else if (quantization.experts.enabled() && quantization.kept_layers() < spec.routes().layers) {
    absl::StrAppend(&text, "  * It may come as ", NameOf(quantization.experts),
                    " blocks and scales.\n");
  }
  return text;
}

std::string DescribeMemory(const ModelSpec& spec, const ModelOptions& options,
                           const Deployment& deployment, const Footprint& need) {
  const int block = options.block_size;
  const int blocks = need.limits.blocks;
  const int64_t cache = need.block * blocks;
  std::string experts = "no routed experts";
  if (spec.routes().layers > 0) {
    experts = absl::StrFormat("%d of each layer's %d experts", need.experts, spec.routes().experts);
    if (deployment.layout.tp > deployment.layout.ep) experts = "a share of each expert";
  }
  if (spec.quantization.kept_layers() > 0) {
    absl::StrAppend(&experts, ", in ", NameOf(spec.quantization.experts));
  }
  if (const std::optional<MtpTensors>& mtp = need.table.mtp) {
    const auto bytes = static_cast<double>(need.weights) - static_cast<double>(mtp->first_byte);
    absl::StrAppendFormat(&experts, "; %.3f GB is the MTP head's", bytes * 1e-9);
  }
  std::vector<Row> rows = {
      {"weights", Size(need.weights), experts},
      {"activations", Size(need.activations),
       absl::StrFormat("--max-num-batched-tokens %d, --max-model-len %d", need.limits.max_tokens,
                       need.max_model_len)},
      {"KV cache", Size(cache),
       absl::StrFormat("%d bytes a token, for %s", need.block / block,
                       options.num_kv_blocks ? absl::StrCat("--num-kv-blocks ", blocks)
                                             : "one sequence of that length")}};
  const int sequences = need.limits.max_sequences, cached = need.limits.cached_prefixes;
  if (need.state > 0) {
    rows.push_back({"recurrent states", Size(need.bounded),
                    absl::StrFormat("%d bytes each: --max-num-seqs %d, --num-state-snapshots %d, "
                                    "and %d spare",
                                    need.state, sequences, cached, Recurrent::kAdmissionBlocks)});
  } else if (need.bounded > 0) {
    rows.push_back({"sliding windows", Size(need.bounded),
                    absl::StrCat("--max-num-seqs ", sequences, ", --num-cached-windows ", cached)});
  }
  rows.push_back({"total", Size(need.weights + need.activations + cache + need.bounded)});
  return absl::StrFormat("Memory of a rank, with %d on %s\n%s", deployment.layout.size(),
                         deployment.gpu ? "GPUs" : "CPUs", Columns(rows));
}

Row DescribeCache(const ParallelLayout& layout, int64_t tokens) {
  if (tokens == 0) return {FlagsOf(layout), "no room"};
  const std::string groups =
      layout.dp() > 1 ? absl::StrFormat(", in %d caches of %d", layout.dp(), tokens) : "";
  return {FlagsOf(layout), absl::StrCat(tokens * layout.dp(), " tokens", groups)};
}

// A layout fits if it has room for one sequence of the longest length.
std::string DescribeFit(const ModelSpec& spec, const ModelOptions& options, Deployment deployment,
                        const Footprint& need, Backend& backend) {
  constexpr int kMostRanks = 128;
  const std::string own = absl::StrFormat(
      "KV cache on GPUs of %.0f GB, with --gpu-memory-utilization %g\n%s\n",
      static_cast<double>(deployment.gpu_bytes.value_or(0)) * 1e-9, options.gpu_memory_utilization,
      Columns({DescribeCache(deployment.layout, need.cache_tokens)}));
  for (int ranks = 1; ranks <= kMostRanks; ++ranks) {
    std::multimap<int64_t, Row, std::greater<>> fitting;  // by all their tokens
    for (const ParallelLayout& layout : UsualLayouts(spec, ranks)) {
      deployment.layout = layout;
      const auto other =
          MeasureFootprint(spec, options, deployment, backend, /*lists_tensors=*/false);
      if (!other.ok() || other->cache_tokens < need.max_model_len) continue;
      fitting.emplace(other->cache_tokens * layout.dp(),
                      DescribeCache(layout, other->cache_tokens));
    }
    if (fitting.empty()) continue;
    std::vector<Row> rows;
    for (const auto& [tokens, row] : fitting) rows.push_back(row);
    return absl::StrFormat("%sThe fewest GPUs with room for a sequence of %d tokens: %d\n%s", own,
                           need.max_model_len, ranks, Columns(rows));
  }
  return absl::StrFormat(
      "%sNo layout of up to %d GPUs has room for a sequence of %d tokens; lower --max-model-len.\n",
      own, kMostRanks, need.max_model_len);
}

}  // namespace

bool HasWeights(const std::filesystem::path& folder) {
  std::error_code unreadable;  // Reading config.json will report it.
  return std::ranges::any_of(
      std::filesystem::directory_iterator(folder, unreadable),
      [](const auto& file) { return file.path().extension() == ".safetensors"; });
}

absl::Status ReportDryRun(const ModelFiles& files, const ModelOptions& options,
                          const Deployment& deployment, Backend& backend, std::ostream& out) {
  LS_ASSIGN_OR_RETURN(const Footprint need,
                      MeasureFootprint(files.spec, options, deployment, backend));
  out << DescribeModel(files.spec, need.table) << '\n'
      << DescribeMemory(files.spec, options, deployment, need) << '\n';
  if (deployment.gpu_bytes) {
    out << DescribeFit(files.spec, options, deployment, need, backend) << '\n';
  }
  out << std::flush;
  if (files.checkpoint == nullptr) {
    out << "No weights were checked.\n";
    return absl::OkStatus();
  }
  LS_RETURN_IF_ERROR(files.planned.status());
  out << absl::StrFormat("The checkpoint's %d tensors fit; %d of them would be skipped.\n",
                         files.planned->source->tensors().size(), files.planned->plan.skipped);
  return absl::OkStatus();
}

}  // namespace lockstep
