#include "runtime/executor/fingerprint.h"

#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "loaders/json_file.h"
#include "runtime/spec/numerics.h"

namespace lockstep {
namespace {

absl::Status CompareConfig(const Model& model, const std::filesystem::path& path) {
  LS_ASSIGN_OR_RETURN(nlohmann::json fields, ReadJsonFile(path));
  // A folder in a trainer's layout may hold that trainer's own settings under this name.
  if (model.mapping != nullptr && !fields.contains("model_type")) return absl::OkStatus();
  // These say which class saved the tensors and how they are stored, which the tensors show.
  fields.erase("architectures");
  fields.erase("quantization_config");
  LS_ASSIGN_OR_RETURN(const Config json, Config::Parse(fields.dump(), "config.json"));
  LS_ASSIGN_OR_RETURN(const ModelConfig config, MapModelConfig(json));
  return CompareNumerics({DescribeNumerics(config, model.precision), "in the folder's config.json"},
                         {DescribeNumerics(model.config, model.precision), "on the server"});
}

}  // namespace

std::string NumericsFingerprint(const ModelConfig& config, Precision precision) {
  const std::string numerics = DescribeNumerics(config, precision);
  Hasher hasher;
  hasher.Add(std::as_bytes(std::span(numerics)));
  return HexDigest(hasher.Digest());
}

absl::Status CheckFolderConfig(const Model& model, const std::filesystem::path& folder) {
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
