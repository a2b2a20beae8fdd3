// A mapping from one folder to another.
#pragma once

#include "loaders/aoa/note.h"
#include "loaders/aoa/planner.h"
#include "loaders/checkpoint.h"
#include "loaders/checkpoint_writer.h"

namespace lockstep::aoa {

struct ConversionOptions {
  std::filesystem::path source;
  std::filesystem::path config;
  bool reverse = false;        // the other way from what the config says
  std::filesystem::path like;  // a checkpoint with the left side's tensors, for a reverse
  std::optional<int> tp_degree;
  bool headers_only = false;
};

class Conversion {
 public:
  // Finds every fault of the mapping, from the headers alone. Unless `headers_only`, a reverse then
  // reads the values that it downcasts, to see whether they lose bits.
  static absl::StatusOr<std::unique_ptr<Conversion>> Prepare(const ConversionOptions& options);

  const Plan& plan() const { return plan_; }
  // Losses and assumptions, a line each.
  const std::vector<std::string>& warnings() const { return warnings_; }

  // Adds the metadata and the source's other files to `options`.
  absl::Status Write(const std::filesystem::path& folder, WriteOptions options) const;

 private:
  Conversion() = default;
  absl::Status PlanReverse(const ConversionOptions& options);
  absl::StatusOr<std::optional<Note>> AdoptNote(const ConversionOptions& options);
  absl::StatusOr<TensorMap> LeftSide(const ConversionOptions& options);
  absl::Status ReportRounding(bool headers_only);

  std::filesystem::path folder_;
  std::unique_ptr<Checkpoint> source_;
  Program program_;
  Plan plan_;
  Metadata note_;
  std::vector<std::string> warnings_;
};

}  // namespace lockstep::aoa
