// All of a model's folder that can be read and checked without a device.
#pragma once

#include <filesystem>
#include <memory>

#include "loaders/checkpoint.h"
#include "loaders/tokenizer/tokenizer.h"
#include "runtime/executor/model_options.h"
#include "runtime/weights/mapping.h"

namespace lockstep {

class ChatTemplate;

// The tensors of a checkpoint or an update, and what to do with them.
struct PlannedSource {
  std::unique_ptr<TensorSource> mapped;  // may be null
  const TensorSource* source = nullptr;
  LoadPlan plan;
};

struct ModelFiles {
  static absl::StatusOr<ModelFiles> Open(const std::filesystem::path& folder,
                                         const ModelOptions& options);

  ModelSpec spec;
  Precision precision;                     // with the router's default resolved
  std::unique_ptr<Tokenizer> tokenizer;    // null if the folder has none
  std::unique_ptr<Checkpoint> checkpoint;  // null with dummy weights
  std::unique_ptr<Mapping> mapping;        // null without --aoa-config
  std::shared_ptr<const ChatTemplate> chat_template;
  // Of `checkpoint`. A misfit is reported later, once the other ranks can hear of it or a dry run
  // has listed what would fit.
  absl::StatusOr<PlannedSource> planned = PlannedSource();

  RoundingPlan rounding() const { return ResolveRounding(spec, precision); }
};

}  // namespace lockstep
