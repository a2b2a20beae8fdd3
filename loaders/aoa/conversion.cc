#include "loaders/aoa/conversion.h"

#include <algorithm>
#include <system_error>

#include "loaders/aoa/inverse.h"
#include "loaders/aoa/macros.h"
#include "loaders/aoa/mapped_source.h"
#include "loaders/aoa/parser.h"

namespace lockstep::aoa {
namespace {

namespace fs = std::filesystem;

// The config, the tokenizer and their like: no weights in any format, and no index of them.
std::vector<fs::path> CompanionsIn(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path& path = entry->path();
    if (!entry->is_regular_file(ignored) || path.native().ends_with(".index.json")) continue;
    for (const char* extension : {".json", ".txt", ".model", ".jinja", ".tiktoken", ".md", ".py"}) {
      if (path.extension() == extension) files.push_back(path);
    }
  }
  return files;
}

// A tensor that `forward` does not know is copied as it is, which is wrong if a statement made it.
absl::Status CheckLeftovers(const Program& program, const Plan& forward, const TensorMap& right,
                            const char* left_side) {
  const Writers writers(program);
  Budget budget;
  TensorProblems problems;
  for (const auto& [name, tensor] : right) {
    if (forward.outputs.contains(name) || forward.added.contains(name)) continue;
    LS_ASSIGN_OR_RETURN(const Statement* writer, writers.Of(name, budget));
    if (writer == nullptr) continue;
    problems.Add(name, absl::StrFormat("%s makes it from a tensor that %s lacks",
                                       writer->arrow.Where(), left_side));
  }
  return problems.status();
}

// True if the piece's one cast changes a value.
absl::StatusOr<bool> Rounds(const TensorSource& source, const Piece& piece) {
  constexpr int64_t kStepBytes = 1 << 20;
  Plan plan;
  View& stored = plan.outputs[""].view = Whole(*piece.source);
  for (const Piece::Axis& axis : piece.axes) {
    stored = Slice(stored, axis.source_axis, axis.source_origin, axis.extent);
  }
  const Float type = *ParseFloat(stored.dtype);
  LS_ASSIGN_OR_RETURN(const auto mapped, OpenMapped(source, std::move(plan)));
  const StoredTensor& tensor = mapped->tensors().begin()->second;
  std::vector<std::byte> before, after;
  for (int64_t at = 0; at < tensor.bytes && before == after; at += kStepBytes) {
    before.resize(std::min(kStepBytes, tensor.bytes - at));
    LS_RETURN_IF_ERROR(mapped->Read(tensor, at, before));
    after = before;
    Cast(type, std::vector{piece.casts[0], type}, after);
  }
  return before != after;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Conversion>> Conversion::Prepare(const ConversionOptions& options) {
  std::unique_ptr<Conversion> owned(new Conversion);
  Conversion& conversion = *owned;
  conversion.folder_ = options.source;
  LS_ASSIGN_OR_RETURN(conversion.source_, Checkpoint::Open(options.source));
  const int degree = options.tp_degree.value_or(1);
  LS_ASSIGN_OR_RETURN(conversion.program_,
                      ReadProgram(options.config, ModelSettings(options.source, degree)));
  const TensorMap& tensors = conversion.source_->tensors();
  const std::string name = ShownPath(options.config);
  if (conversion.program_.reverse != options.reverse) {
    LS_RETURN_IF_ERROR(WithContext(conversion.PlanReverse(options), name));
  } else if (!options.like.empty()) {
    return Invalid("--like is for statements that run in reverse, and these run forward");
  } else {
    absl::StatusOr<Plan> plan = PlanForward(conversion.program_, tensors, {});
    LS_RETURN_IF_ERROR(WithContext(plan.status(), name));
    conversion.plan_ = *std::move(plan);
    conversion.note_[kNoteKey] = Note{FingerprintOf(conversion.program_), degree, tensors}.Text();
    for (const std::string& added : conversion.plan_.added) {
      if (conversion.plan_.outputs.contains(added)) continue;
      conversion.plan_.losses.Add(added, "not written, since an add gives it no values");
    }
  }
  if (const absl::Status losses = conversion.plan_.losses.status(); !losses.ok()) {
    conversion.warnings_.emplace_back(losses.message());
  }
  if (conversion.plan_.outputs.empty()) return Invalid("%s: no tensor is left to write", name);
  if (conversion.plan_.outputs.contains("__metadata__")) {
    return Invalid("%s: safetensors reserves \"__metadata__\"; give the tensor another name", name);
  }
  return owned;
}

absl::Status Conversion::PlanReverse(const ConversionOptions& options) {
  LS_ASSIGN_OR_RETURN(const TensorMap left, LeftSide(options));
  const TensorMap& right = source_->tensors();
  LS_ASSIGN_OR_RETURN(const Plan forward, PlanForward(program_, left, {.destination = &right}));
  LS_RETURN_IF_ERROR(
      CheckLeftovers(program_, forward, right, options.like.empty() ? "the left side" : "--like"));
  LS_ASSIGN_OR_RETURN(plan_, Invert(forward, left, right, /*whole=*/true));
  return ReportRounding(options.headers_only);
}

// The source's note, if it is from this mapping. Its degree then stands in for an absent flag.
absl::StatusOr<std::optional<Note>> Conversion::AdoptNote(const ConversionOptions& options) {
  const auto text = source_->metadata().find(kNoteKey);
  if (text == source_->metadata().end()) return std::nullopt;
  absl::StatusOr<Note> note = Note::Parse(text->second);
  if (!note.ok() && options.like.empty()) {
    return Invalid("%s; give the sizes with --like", note.status().message());
  }
  if (!note.ok() || !note->IsFrom(program_)) {
    warnings_.push_back(absl::StrCat(
        note.ok() ? "the checkpoint's note is from another mapping" : note.status().message(),
        ", and is not used"));
    return std::nullopt;
  }
  const int degree = options.tp_degree.value_or(note->tp_degree);
  LS_ASSIGN_OR_RETURN(program_, ReadProgram(options.config, ModelSettings(folder_, degree)));
  LS_RETURN_IF_ERROR(note->Check(program_, degree));
  return *std::move(note);
}

absl::StatusOr<TensorMap> Conversion::LeftSide(const ConversionOptions& options) {
  LS_ASSIGN_OR_RETURN(std::optional<Note> note, AdoptNote(options));
  if (!options.like.empty()) {
    LS_ASSIGN_OR_RETURN(const auto like, Checkpoint::Open(options.like));
    return like->tensors();
  }
  if (note) return std::move(note->left);
  for (const Statement& statement : program_.statements) {
    if (statement.right.empty()) {
      warnings_.push_back(statement.arrow.Where() + ": what it removes cannot be restored");
    } else if (statement.fusion != Fusion::kNone && statement.left.size() > 1) {
      warnings_.push_back(statement.arrow.Where() +
                          ": is undone as the macro unfuses, into heads or halves of one size");
    }
  }
  return InferLeftSide(program_, source_->tensors());
}

// Values that were only upcast fit their old type. Those that were trained since do not.
absl::Status Conversion::ReportRounding(bool headers_only) {
  TensorProblems rounded;
  for (const auto& [name, output] : plan_.outputs) {
    for (const Piece& piece : output.view.pieces) {
      const std::string& stored = piece.source->second.dtype;
      if (piece.casts.empty() || !IsDowncast(ParseFloat(stored), piece.casts[0])) continue;
      if (!headers_only) {
        LS_ASSIGN_OR_RETURN(const bool rounds, Rounds(*source_, piece));
        if (!rounds) continue;
      }
      rounded.Add(name, absl::StrCat(headers_only ? "may be " : "", "rounded from ", stored, " to ",
                                     output.view.dtype));
      break;
    }
  }
  if (const absl::Status status = rounded.status(); !status.ok()) {
    warnings_.emplace_back(status.message());
  }
  return absl::OkStatus();
}

absl::Status Conversion::Write(const fs::path& folder, WriteOptions options) const {
  LS_ASSIGN_OR_RETURN(const auto mapped, OpenMapped(*source_, plan_));
  options.metadata = source_->metadata();
  options.metadata.erase(kNoteKey);
  options.metadata.emplace("format", "pt");  // transformers refuses metadata that names none
  options.first_metadata = note_;
  options.other_files = CompanionsIn(folder_);
  return WriteCheckpoint(*mapped, folder, options);
}

}  // namespace lockstep::aoa
