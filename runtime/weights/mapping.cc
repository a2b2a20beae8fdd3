#include "runtime/weights/mapping.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/log.h"
#include "loaders/aoa/inverse.h"
#include "loaders/aoa/mapped_source.h"
#include "loaders/aoa/note.h"
#include "loaders/aoa/parser.h"
#include "loaders/checkpoint.h"
#include "loaders/input_file.h"
#include "runtime/spec/tensor_names.h"

namespace lockstep {
namespace {

// The model's names and shapes. It takes any of three types, so those are left empty.
TensorMap TensorsOf(const TensorTable& table) {
  TensorMap tensors;
  for (const auto& [name, entry] : table.entries) {
    if (name.ends_with(TensorNames::kBlocks)) continue;  // The entry has the shape of its values.
    for (const Extent& extent : entry.shape) tensors[name].shape.push_back(extent.size);
  }
  return tensors;
}

// Plans one source against the model.
class Fitting {
 public:
  Fitting(const aoa::Program& program, const TensorSource& source, const TensorTable& table)
      : program_(program), given_(source.tensors()), table_(table), model_(TensorsOf(table)) {}

  absl::StatusOr<aoa::Plan> Plan(bool partial) {
    const auto optional = [&](const std::string& name) {
      return IsPastTheLastLayer(name, table_.layers) || table_.IsUnused(name);
    };
    if (!program_.reverse) {
      LS_ASSIGN_OR_RETURN(aoa::Plan plan,
                          aoa::PlanForward(program_, given_, {&model_, partial, optional}));
      LS_RETURN_IF_ERROR(CheckShapes(plan, model_, "the model"));
      return plan;
    }
    LS_ASSIGN_OR_RETURN(const aoa::Plan forward, aoa::PlanForward(program_, model_,
                                                                  {.destination = &given_,
                                                                   .may_be_absent = optional,
                                                                   .partial_destination = true}));
    LS_RETURN_IF_ERROR(CheckShapes(forward, given_, "the checkpoint"));
    return aoa::Invert(forward, model_, given_, /*whole=*/false);
  }

  // For a source that fits the model as it is. Fails unless its shapes rule the mapping out, or
  // the mapping would change no weight.
  absl::Status CheckThatItIsUnmapped() {
    const absl::StatusOr<aoa::Plan> plan = Plan(/*partial=*/true);
    if (misshapen_) return absl::OkStatus();
    std::string doubt = plan.ok() ? "" : absl::StrCat("fails on them: ", plan.status().message());
    for (auto entry = given_.begin(); entry != given_.end() && doubt.empty(); ++entry) {
      if (model_.contains(entry->first) && !Keeps(*plan, *entry)) {
        doubt = "would change " + Quoted(entry->first);
      }
    }
    if (doubt.empty()) return absl::OkStatus();
    return Invalid(
        "names and shapes do not show which layout this is; start the daemon with --aoa-apply "
        "always or updates. The tensors fit the model as they are, but the mapping %s",
        doubt);
  }

 private:
  static bool Keeps(const aoa::Plan& plan, const aoa::Entry& entry) {
    const auto output = plan.outputs.find(entry.first);
    if (output == plan.outputs.end() || output->second.view.pieces.size() != 1) return false;
    const aoa::Piece& piece = output->second.view.pieces[0];
    const auto downcasts = [&](aoa::Float to) {
      return aoa::IsDowncast(aoa::ParseFloat(entry.second.dtype), to);
    };
    return piece.source == &entry && piece.axes == aoa::Whole(entry).pieces[0].axes &&
           std::ranges::none_of(piece.casts, downcasts);
  }

  absl::Status CheckShapes(const aoa::Plan& plan, const TensorMap& tensors, const char* owner) {
    absl::Status status = aoa::CheckShapes(plan, tensors, owner);
    misshapen_ = !status.ok();
    return status;
  }

  const aoa::Program& program_;
  const TensorMap& given_;
  const TensorTable& table_;
  const TensorMap model_;
  bool misshapen_ = false;
};

// A head that is made from the embedding it is tied to would keep a stream's copy of it waiting.
void DropTiedHead(aoa::Plan& plan, const TensorTable& table) {
  const auto head = plan.outputs.find("lm_head.weight");
  if (head == plan.outputs.end()) return;
  const auto is_its_embedding = [&](const auto& output) {
    const auto entry = table.entries.find(output.first);
    return output.first != head->first && entry != table.entries.end() &&
           entry->second.slots == table.entries.at(head->first).slots &&
           output.second.view == head->second.view;
  };
  if (std::ranges::any_of(plan.outputs, is_its_embedding)) plan.outputs.erase(head);
}

// The note's degree is not adopted, since later updates, which have no note, would not get it.
absl::Status CheckNote(const TensorSource& source, const aoa::Program& program, int degree) {
  const auto* checkpoint = dynamic_cast<const Checkpoint*>(&source);
  if (!program.reverse || checkpoint == nullptr) return absl::OkStatus();
  const auto text = checkpoint->metadata().find(aoa::kNoteKey);
  if (text == checkpoint->metadata().end()) return absl::OkStatus();
  const absl::StatusOr<aoa::Note> note = aoa::Note::Parse(text->second);
  if (!note.ok()) LogWarning("%s, and is not used", note.status().message());
  return note.ok() && note->IsFrom(program) ? note->Check(program, degree) : absl::OkStatus();
}

// Two of these fit in a gRPC status.
std::string Shortened(const absl::Status& status) {
  size_t length = 3000;
  std::string message(status.message());
  if (message.size() <= length) return message;
  while (length > 0 && (message[length] & 0xc0) == 0x80) --length;  // to a UTF-8 character's start
  return message.substr(0, length) + "...";
}

}  // namespace

absl::StatusOr<std::unique_ptr<Mapping>> Mapping::Read(const MappingOptions& options,
                                                       const std::filesystem::path& folder) {
  if (options.config.empty()) return nullptr;
  LS_ASSIGN_OR_RETURN(
      aoa::Program program,
      aoa::ReadProgram(options.config, aoa::ModelSettings(folder, options.tp_degree)));
  return std::unique_ptr<Mapping>(new Mapping(std::move(program), options));
}

absl::StatusOr<std::unique_ptr<TensorSource>> Mapping::Apply(const TensorSource& source,
                                                             const TensorTable& table,
                                                             Occasion occasion) const {
  using When = MappingOptions::When;
  if (options_.when == When::kUpdates && occasion == Occasion::kLoad) return nullptr;
  const bool partial = occasion == Occasion::kPartialUpdate;
  const std::string context = ShownPath(options_.config);
  if (options_.when != When::kAuto) return Map(source, table, partial);
  const absl::Status unmapped = PlanLoad(source, table, partial).status();
  if (unmapped.ok()) {
    LS_RETURN_IF_ERROR(
        WithContext(Fitting(program_, source, table).CheckThatItIsUnmapped(), context));
    LogInfo("the tensors have the model's own layout, so %s is not applied", context);
    return nullptr;
  }
  absl::StatusOr<std::unique_ptr<TensorSource>> mapped = Map(source, table, partial);
  absl::Status status = mapped.ok() ? PlanLoad(**mapped, table, partial).status() : mapped.status();
  if (status.ok()) return mapped;
  if (status == unmapped) return status;
  return absl::Status(status.code(),
                      absl::StrCat("neither layout can be read. Mapped: ", Shortened(status),
                                   ". As they are: ", Shortened(unmapped)));
}

absl::StatusOr<std::unique_ptr<TensorSource>> Mapping::Map(const TensorSource& source,
                                                           const TensorTable& table,
                                                           bool partial) const {
  const std::string context = ShownPath(options_.config);
  LS_RETURN_IF_ERROR(WithContext(CheckNote(source, program_, options_.tp_degree), context));
  Fitting fitting(program_, source, table);
  absl::StatusOr<aoa::Plan> plan = fitting.Plan(partial);
  LS_RETURN_IF_ERROR(WithContext(plan.status(), context));
  DropTiedHead(*plan, table);
  const auto where = [](std::string* out, const aoa::Statement* statement) {
    *out += statement->arrow.Where();
  };
  LogInfo("%s maps %d tensors to %d%s%s", context, source.tensors().size(), plan->outputs.size(),
          plan->idle.empty() ? "" : "; no tensor matches ", absl::StrJoin(plan->idle, ", ", where));
  if (const absl::Status losses = plan->losses.status(); !losses.ok()) {
    LogWarning("%s: %s", context, losses.message());
  }
  return aoa::OpenMapped(source, *std::move(plan));
}

}  // namespace lockstep
