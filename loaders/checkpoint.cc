#include "loaders/checkpoint.h"

#include <system_error>
#include <utility>

#include "base/check.h"
#include "base/status.h"
#include "loaders/input_file.h"
#include "loaders/pickle.h"
#include "loaders/safetensors.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// True for a dangling link too, so that the error names the link.
bool IsPresent(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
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
  std::string cause = absl::StrFormat("no %s or %s", kSingleFile, kIndexFile);
  if (error) {
    cause = error.message();
  } else if (!safetensors.empty()) {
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
  std::unique_ptr<Checkpoint> checkpoint(new Checkpoint);
  if (IsPresent(folder / kSingleFile)) {
    LS_RETURN_IF_ERROR(checkpoint->AddShard(folder / kSingleFile));
  } else if (IsPresent(folder / kIndexFile)) {
    LS_RETURN_IF_ERROR(checkpoint->AddIndexedShards(folder / kIndexFile));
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

absl::Status Checkpoint::AddIndexedShards(const fs::path& index_path) {
  LS_ASSIGN_OR_RETURN(const auto index, ReadShardIndex(index_path));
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

}  // namespace lockstep
