#include "loaders/checkpoint.h"

#include <algorithm>
#include <set>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/check.h"
#include "base/status.h"
#include "loaders/input_file.h"
#include "loaders/pickle.h"
#include "loaders/safetensors.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// What the shards of one save share: "00003" for "model-00001-of-00003.safetensors". It is empty
// for a name of any other form.
std::string ShardCountIn(absl::string_view name) {
  if (!absl::ConsumePrefix(&name, "model") || !absl::ConsumeSuffix(&name, ".safetensors")) {
    return "";
  }
  const size_t of = name.rfind("-of-");
  if (of == absl::string_view::npos) return "";
  const std::string count(name.substr(of + 4));
  return std::ranges::all_of(count, absl::ascii_isdigit) ? count : "";
}

absl::Status TwoSavesError(const fs::path& folder, const std::string& one,
                           const std::string& other) {
  return Invalid(
      "%s: %s and %s are from different saves; delete the older save's files, or save into an "
      "empty folder",
      ShownPath(folder), Quoted(one), Quoted(other));
}

// Saving into a used folder leaves what the new files do not overwrite. `shards` are the files that
// would be read, and `start` is the one that says so.
absl::Status CheckOneSave(const fs::path& folder, const char* start,
                          const std::set<std::string>& shards) {
  if (IsPresent(folder / kSingleFile) && !shards.contains(kSingleFile)) {
    return TwoSavesError(folder, kSingleFile, start);
  }
  std::set<std::string> counts = {""}, strays;
  for (const std::string& shard : shards) counts.insert(ShardCountIn(shard));
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!counts.contains(ShardCountIn(name))) strays.insert(name);
  }
  if (error) return FileError(error.value(), folder);
  return strays.empty() ? absl::OkStatus() : TwoSavesError(folder, start, *strays.begin());
}

bool HoldsSafetensors(const fs::path& path) {
  const auto file = InputFile::Open(path);
  Metadata metadata;
  return file.ok() && ReadSafetensorsHeader(**file, metadata).ok();
}

// Says what a folder with neither file holds instead.
absl::Status NoWeightsError(const fs::path& folder) {
  std::string safetensors, misnamed;
  std::error_code error;
  if (fs::is_regular_file(folder, error)) {
    return absl::NotFoundError(absl::StrFormat("%s: is a file; give a folder that holds %s or %s",
                                               ShownPath(folder), kSingleFile, kIndexFile));
  }
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path name = entry->path().filename();
    if (name.extension() == ".safetensors") safetensors = name;
    if (safetensors.empty() && misnamed.empty() && HoldsSafetensors(entry->path())) misnamed = name;
  }
  if (error) return FileError(error.value(), folder);
  std::string cause = absl::StrFormat("no %s or %s", kSingleFile, kIndexFile);
  if (!safetensors.empty()) {
    absl::StrAppendFormat(&cause, ", though %s is there; shards need their index",
                          Quoted(safetensors));
  } else if (!misnamed.empty()) {
    absl::StrAppendFormat(&cause,
                          ", though %s holds safetensors; rename it if it has every tensor whole",
                          Quoted(misnamed));
  }
  return absl::NotFoundError(absl::StrCat(ShownPath(folder), ": ", cause));
}

}  // namespace

Checkpoint::Checkpoint() = default;
Checkpoint::~Checkpoint() = default;

absl::StatusOr<std::unique_ptr<Checkpoint>> Checkpoint::Open(const fs::path& folder) {
  LS_RETURN_IF_ERROR(CheckPath(folder));
  std::unique_ptr<Checkpoint> checkpoint(new Checkpoint);
  if (const fs::path index_path = folder / kIndexFile; IsPresent(index_path)) {
    LS_ASSIGN_OR_RETURN(checkpoint->index_, InputFile::Open(index_path));
    LS_ASSIGN_OR_RETURN(const auto index, ReadShardIndex(index_path));
    std::set<std::string> shards;
    for (const auto& [name, shard] : index) shards.insert(shard);
    LS_RETURN_IF_ERROR(CheckOneSave(folder, kIndexFile, shards));
    LS_RETURN_IF_ERROR(checkpoint->AddIndexedShards(index_path, index));
  } else if (IsPresent(folder / kSingleFile)) {
    LS_RETURN_IF_ERROR(CheckOneSave(folder, kSingleFile, {kSingleFile}));
    LS_RETURN_IF_ERROR(checkpoint->AddShard(folder / kSingleFile));
  } else {
    LS_RETURN_IF_ERROR(RefusePickle(folder));
    return NoWeightsError(folder);
  }
  return checkpoint;
}

absl::Status Checkpoint::AddShard(const fs::path& path) {
  LS_ASSIGN_OR_RETURN(std::unique_ptr<InputFile> file, InputFile::Open(path));
  LS_RETURN_IF_ERROR(RefusePickle(path));
  LS_ASSIGN_OR_RETURN(auto tensors, ReadSafetensorsHeader(*file, metadata_));
  for (auto& [name, tensor] : tensors) {
    tensor.shard = static_cast<int>(shards_.size());
    const auto [stored, is_new] = tensors_.try_emplace(name, std::move(tensor));
    if (!is_new) {
      return Invalid("tensor %s is in both %s and %s", Quoted(name),
                     shards_[stored->second.shard]->shown_path(), file->shown_path());
    }
  }
  shards_.push_back(std::move(file));
  return absl::OkStatus();
}

absl::Status Checkpoint::AddIndexedShards(const fs::path& index_path,
                                          const std::map<std::string, std::string>& index) {
  std::map<std::string, int> shard_numbers;
  for (const auto& [name, shard] : index) {
    const auto [number, is_new] = shard_numbers.try_emplace(shard, shards_.size());
    if (is_new) {
      const absl::Status status = AddShard(index_path.parent_path() / shard);
      if (absl::IsNotFound(status)) {
        return absl::NotFoundError(absl::StrFormat("%s: shard %s is missing; download or copy it",
                                                   ShownPath(index_path), Quoted(shard)));
      }
      LS_RETURN_IF_ERROR(status);
    }
    const auto tensor = tensors_.find(name);
    if (tensor == tensors_.end() || tensor->second.shard != number->second) {
      return Invalid("%s: has no tensor %s, though %s places it there",
                     shards_[number->second]->shown_path(), Quoted(name), kIndexFile);
    }
  }
  return absl::OkStatus();
}

absl::Status Checkpoint::Read(const StoredTensor& tensor, int64_t offset,
                              std::span<std::byte> out) const {
  LS_CHECK(offset >= 0 && std::ssize(out) <= tensor.bytes - offset);
  return shards_[tensor.shard]->Read(tensor.file_offset + offset, out);
}

absl::Status Checkpoint::Finish() const {
  for (const auto& shard : shards_) LS_RETURN_IF_ERROR(shard->CheckUnchanged());
  return index_ != nullptr ? index_->CheckUnchanged() : absl::OkStatus();
}

}  // namespace lockstep
