// Puts --aoa-config between a source and the model.
#pragma once

#include <filesystem>
#include <memory>

#include "loaders/aoa/program.h"
#include "runtime/weights/load_plan.h"

namespace lockstep {

struct MappingOptions {
  enum class When : uint8_t { kAuto, kAlways, kUpdates };

  std::string config;  // empty: there is no mapping
  When when = When::kAuto;
  int tp_degree = 1;
};

class Mapping {
 public:
  enum class Occasion : uint8_t { kLoad, kUpdate, kPartialUpdate };

  // Null if there is no --aoa-config. `folder` holds the model's config.json.
  static absl::StatusOr<std::unique_ptr<Mapping>> Read(const MappingOptions& options,
                                                       const std::filesystem::path& folder);

  // The source in the model's layout, or null if it is to be read as it is. Nothing is read from a
  // sequential source. The source must outlive the result.
  absl::StatusOr<std::unique_ptr<TensorSource>> Apply(const TensorSource& source,
                                                      const TensorTable& table,
                                                      Occasion occasion) const;

  const aoa::Program& program() const { return program_; }

 private:
  Mapping(aoa::Program program, const MappingOptions& options)
      : program_(std::move(program)), options_(options) {}

  absl::StatusOr<std::unique_ptr<TensorSource>> Map(const TensorSource& source,
                                                    const TensorTable& table, bool partial) const;

  const aoa::Program program_;
  const MappingOptions options_;
};

}  // namespace lockstep
