// What is known of a served model once it has loaded. It never changes, so any thread may read it.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "loaders/tokenizer/tokenizer.h"
#include "runtime/cache/cache_spec.h"
#include "runtime/executor/speculation_options.h"
#include "runtime/parallel/layout.h"
#include "runtime/spec/rounding_plan.h"
#include "runtime/weights/mapping.h"
#include "runtime/weights/weight_identity.h"

namespace lockstep {

class ChatTemplate;

struct ModelInfo {
  ModelSpec spec;
  Precision precision;  // the flags that gave `rounding`
  RoundingPlan rounding;
  std::unique_ptr<Tokenizer> tokenizer;  // may be null
  // Never null in a daemon. If the model has none, it says so when it is asked to render.
  std::shared_ptr<const ChatTemplate> chat_template;
  std::unique_ptr<Mapping> mapping;  // may be null
  ParallelLayout layout;
  std::string device;  // for people

  CacheSpec cache;
  int max_model_len = 0;
  SchedulingLimits scheduling;
  SpeculationOptions speculation;
  int64_t max_expert_padding = 0;                  // as in ExpertExchange::Shape
  std::shared_ptr<const WeightIdentity> identity;  // as loaded; Controller knows of updates
};

// For an update: fails if the folder has a config.json that describes another function.
absl::Status CheckFolderConfig(const ModelInfo& model, const std::filesystem::path& folder);

}  // namespace lockstep
