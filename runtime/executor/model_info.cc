#include "runtime/executor/model_info.h"

#include <nlohmann/json.hpp>

#include "base/status.h"
#include "loaders/json_file.h"
#include "runtime/spec/numerics.h"
#include "runtime/spec/read_spec.h"

namespace lockstep {
namespace {

absl::Status CompareConfig(const ModelInfo& model, const std::filesystem::path& path) {
  LS_ASSIGN_OR_RETURN(nlohmann::json fields, ReadJsonFile(path));
  // A folder in a trainer's layout may hold that trainer's own settings under this name.
  if (model.mapping != nullptr && !fields.contains("model_type")) return absl::OkStatus();
  // These say which class saved the tensors and how they are stored, which the tensors show.
  fields.erase("architectures");
  fields.erase("quantization_config");
  LS_ASSIGN_OR_RETURN(const Config json, Config::Parse(fields.dump(), "config.json"));
  LS_ASSIGN_OR_RETURN(const ModelSpec spec, ParseModelSpec(json));
  return CompareNumerics({DescribeNumerics(spec, ResolveRounding(spec, model.precision)),
                          "in the folder's config.json"},
                         {DescribeNumerics(model.spec, model.rounding), "on the server"});
}

}  // namespace

absl::Status CheckFolderConfig(const ModelInfo& model, const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  std::error_code absent;
  if (!exists(symlink_status(path, absent))) return absl::OkStatus();
  const absl::Status same = CompareConfig(model, path);
  if (same.ok()) return absl::OkStatus();
  return Invalid(
      "%s. An update replaces only the weights: restart the daemon on this folder, or give the "
      "folder the daemon's config.json",
      same.message());
}

}  // namespace lockstep
