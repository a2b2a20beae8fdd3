#include "server/cluster/rank_facts.h"

#include <array>

#include "absl/strings/str_join.h"
#include "base/hash.h"
#include "loaders/aoa/note.h"
#include "loaders/input_file.h"
#include "runtime/spec/numerics.h"
#include "server/api/speculative_config.h"

namespace lockstep {
namespace {

std::string DigestOf(std::string_view bytes) {
  return absl::StrFormat("%016x", Checksum(std::as_bytes(std::span(bytes)), 0));
}

std::string Shown(const std::optional<int>& value) { return value ? absl::StrCat(*value) : "none"; }
std::string Shown(bool on) { return on ? "on" : "off"; }
std::string Shown(Quantization format) { return format.enabled() ? NameOf(format) : "none"; }

// By what its statements do, so that the file's path, layout and comments do not count.
std::string Shown(const Mapping* mapping) {
  if (mapping == nullptr) return "none";
  const aoa::Program& program = mapping->program();
  const aoa::Fingerprint forward = aoa::FingerprintOf(program);
  std::string meaning = absl::StrCat(forward.names, forward.operations, Shown(program.reverse));
  for (const aoa::Statement& statement : program.statements) {
    absl::StrAppend(&meaning, ",", statement.src_dtype ? StoredName(*statement.src_dtype) : "");
  }
  return "the mapping " + DigestOf(meaning);
}

// Rank 0 relays an update's bytes as they are stored, so all ranks must read them alike.
std::string ShownQuantization(const ModelSpec& spec) {
  const QuantizationConfig& quantization = spec.quantization;
  std::vector<int> kept;
  for (int layer = 0; layer < spec.num_layers() + (spec.mtp ? 1 : 0); ++layer) {
    if (spec.KeepsExpertsQuantized(layer)) kept.push_back(layer);
  }
  if (!quantization.matrices.enabled()) return "none";
  return absl::StrFormat("%s (experts %s, kept so in layers [%s])", Shown(quantization.matrices),
                         Shown(quantization.experts), absl::StrJoin(kept, ","));
}

absl::Status CompareRankNumerics(Group& group, const ModelFiles& files) {
  LS_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                      group.AllGather(DescribeNumerics(files.spec, files.rounding())));
  for (int rank = 1; rank < group.size(); ++rank) {
    LS_RETURN_IF_ERROR(WithContext(
        CompareNumerics({all[rank], absl::StrCat("on rank ", rank)}, {all[0], "on rank 0"}),
        "the ranks differ in their numerics"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CompareRanks(Group& group, const ModelOptions& options, const ModelFiles& files,
                          const Backend& backend, Arithmetic arithmetic) {
  if (group.size() == 1) return absl::OkStatus();
  LS_ASSIGN_OR_RETURN(const auto file, InputFile::Open("/proc/self/exe"));
  LS_ASSIGN_OR_RETURN(const std::string program, file->ReadString(0, file->size()));
  LS_RETURN_IF_ERROR(group.Compare({
      {"their build", absl::StrCat(LOCKSTEP_VERSION, " (", DigestOf(program), ")")},
      {"--device", backend.device().Memory() ? "cuda" : "cpu"},
  }));
  LS_RETURN_IF_ERROR(CompareRankNumerics(group, files));

  constexpr std::array kMappedWhen = {"auto", "always", "updates"};
  const ModelSpec& spec = files.spec;
  LS_RETURN_IF_ERROR(group.Compare({
      {"arithmetic", NameOf(arithmetic)},
      {"model_type", spec.model_type},  // It orders the tensors that ranks relay and hash.
      {"--load-format", options.dummy_weights ? "dummy" : "auto"},
      {"--speculative-config", DescribeSpeculation(options.speculation)},
      {"--dequantize", Shown(options.dequantize)},
      {"quantization_config", ShownQuantization(spec)},
      {"--aoa-apply", kMappedWhen[static_cast<int>(options.mapping.when)]},
      {"--aoa-tp-degree", absl::StrCat(options.mapping.tp_degree)},
      {"--aoa-config", Shown(files.mapping.get())},
      {"--max-model-len, or else max_position_embeddings",
       absl::StrCat(options.max_model_len.value_or(spec.max_positions))},
      {"--max-num-seqs",
       absl::StrCat(options.max_num_seqs.value_or(ModelOptions::kUsualSequences))},
      {"--kernel-choices", options.kernel_choices.Text()},
      {"--expert-padding-kb", absl::StrCat(options.expert_padding_kb)},
      {"--max-num-batched-tokens", Shown(options.max_num_batched_tokens)},
      {"--block-size", absl::StrCat(options.block_size)},
  }));
  if (arithmetic != Arithmetic::kUnknown) return absl::OkStatus();
  return Invalid(
      "the ranks' arithmetic is unknown, so nothing shows that their GPUs give the same bits; "
      "serve on one rank, or with --dtype float32");
}

}  // namespace lockstep
