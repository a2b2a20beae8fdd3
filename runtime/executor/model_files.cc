#include "runtime/executor/model_files.h"

#include <algorithm>

#include "base/log.h"
#include "kernels/reference/reference.h"
#include "loaders/chat/chat_template.h"
#include "loaders/pickle.h"
#include "runtime/executor/text_files.h"
#include "runtime/models/decoder.h"
#include "runtime/spec/mtp.h"
#include "runtime/spec/read_spec.h"
#include "runtime/weights/kept_experts.h"

namespace lockstep {
namespace {

// Names, shapes and the order of slots are the same on every device and rank, at any precision. So
// a load plan for this table, which has no memory, suits them all.
TensorTable TableWithoutDevice(const ModelFiles& files) {
  Arena nowhere;
  ReferenceBackend backend(Arithmetic::kFma);
  return DeclareModel(files.spec, files.rounding(), {}, backend.packer(), nowhere).tensors;
}

absl::StatusOr<PlannedSource> PlanCheckpoint(const ModelFiles& files, const TensorTable& table) {
  PlannedSource planned{.source = files.checkpoint.get()};
  if (files.mapping != nullptr) {
    LS_ASSIGN_OR_RETURN(planned.mapped,
                        files.mapping->Apply(*files.checkpoint, table, Mapping::Occasion::kLoad));
  }
  if (planned.mapped != nullptr) planned.source = planned.mapped.get();
  LS_ASSIGN_OR_RETURN(planned.plan, PlanLoad(*planned.source, table, /*allow_missing=*/false));
  if (const absl::Status head = CheckThatMtpIsFilled(planned.plan, table); !head.ok()) {
    return RefuseMtp(
        absl::StrCat("the checkpoint lacks tensors of the head, which transformers does not save: ",
                     head.message()));
  }
  return planned;
}

// An fp32 router beside 16-bit matrices was kept so on purpose. One in an fp32 checkpoint was not.
// The MTP head has no say, or serving it could change the model's bits.
bool StoresRouterInFp32(const LoadPlan& plan, const TensorTable& table) {
  const auto stores = [&](Slot::Role role, int bytes) {
    return std::ranges::any_of(plan.reads, [&](const LoadPlan::Read& read) {
      return read.slot < table.target_slots() && table.slots[read.slot].role == role &&
             SizeOf(read.values.type) == bytes;
    });
  };
  return stores(Slot::Role::kRouter, 4) && stores(Slot::Role::kMatrix, 2);
}

}  // namespace

absl::StatusOr<ModelFiles> ModelFiles::Open(const std::filesystem::path& folder,
                                            const ModelOptions& options) {
  ModelFiles files{.precision = options.precision};
  if (!options.dummy_weights) LS_RETURN_IF_ERROR(RefusePickle(folder));
  LS_ASSIGN_OR_RETURN(files.spec, ReadModelSpec(folder));
  if (options.speculation.method == SpeculationOptions::Method::kMtp) {
    LS_RETURN_IF_ERROR(AddMtpHead(files.spec));
  }
  if (!options.dequantize && options.precision.dtype == DType::kBf16) {
    LS_RETURN_IF_ERROR(KeepExpertsQuantized(files.spec));
  }
  LS_ASSIGN_OR_RETURN(files.mapping, Mapping::Read(options.mapping, folder));
  if (options.precision.high_precision_norm && !files.spec.has_qk_norm()) {
    return Invalid("--high-precision-norm: this %s model has no q/k RMSNorm for it to act on",
                   files.spec.model_type);
  }
  if (options.max_model_len > files.spec.max_positions) {
    return Invalid("--max-model-len is %d, but config.json allows %d (max_position_embeddings)",
                   *options.max_model_len, files.spec.max_positions);
  }
  LS_ASSIGN_OR_RETURN(AutoTokenizer text, LoadTokenizer(folder, files.spec));
  files.tokenizer = std::move(text.tokenizer);
  LS_ASSIGN_OR_RETURN(files.chat_template,
                      ChatTemplate::Load(folder, text.special_tokens, options.chat));
  for (const std::string& problem : files.chat_template->problems()) {
    LogWarning("a chat template cannot be used, and --chat-template can replace it: %s", problem);
  }
  const Moe* moe = files.spec.First<Moe>();
  bool has_fp32_router = moe != nullptr && moe->router_is_fp32;
  if (!options.dummy_weights) {
    LS_ASSIGN_OR_RETURN(files.checkpoint, Checkpoint::Open(folder));
    const TensorTable table = TableWithoutDevice(files);
    files.planned = PlanCheckpoint(files, table);
    has_fp32_router |= files.planned.ok() && StoresRouterInFp32(files.planned->plan, table);
  }
  files.precision.moe_gate_fp32 |= options.router_follows_model && has_fp32_router;
  return files;
}

}  // namespace lockstep
