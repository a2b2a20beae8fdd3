#include "loaders/checkpoint_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Shard = std::vector<const TensorMap::value_type*>;
using Put = std::function<absl::Status(std::span<const std::byte>)>;

constexpr int64_t kStepBytes = 4 << 20;

// The file is on the disk once this has succeeded.
absl::Status WriteFile(const fs::path& path, const std::function<absl::Status(const Put&)>& fill) {
  const int file = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return FileError(errno, path);
  const absl::Cleanup close = [file] { ::close(file); };
  LS_RETURN_IF_ERROR(fill([&](std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const ssize_t written = ::write(file, bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) return FileError(errno, path);
      bytes = bytes.subspan(std::max<ssize_t>(written, 0));
    }
    return absl::OkStatus();
  }));
  return ::fsync(file) == 0 ? absl::OkStatus() : FileError(errno, path);
}

std::vector<Shard> CutIntoShards(const TensorMap& tensors, int64_t shard_bytes) {
  Shard all;
  for (const auto& entry : tensors) all.push_back(&entry);
  std::ranges::stable_sort(all, {}, [](const auto* entry) {
    return std::pair(entry->second.shard, entry->second.file_offset);
  });
  std::vector<Shard> shards(1);
  int64_t bytes = 0;
  for (const auto* entry : all) {
    if (bytes > 0 && bytes + entry->second.bytes > shard_bytes) {
      shards.emplace_back();
      bytes = 0;
    }
    shards.back().push_back(entry);
    bytes += entry->second.bytes;
  }
  return shards;
}

std::string JsonObject(const Metadata& members) {
  const auto member = [](std::string* out, const auto& pair) {
    absl::StrAppend(out, JsonString(pair.first), ":", JsonString(pair.second));
  };
  return absl::StrCat("{", absl::StrJoin(members, ",", member), "}");
}

// With its length before it.
std::string HeaderOf(const Shard& shard, const Metadata& metadata) {
  std::string json = "{\"__metadata__\":" + JsonObject(metadata);
  int64_t offset = 0;
  for (const auto* entry : shard) {
    const auto& [name, tensor] = *entry;
    absl::StrAppendFormat(&json, R"(,%s:{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})",
                          JsonString(name), tensor.dtype, absl::StrJoin(tensor.shape, ","), offset,
                          offset + tensor.bytes);
    offset += tensor.bytes;
  }
  json += '}';
  json.resize((json.size() + 7) / 8 * 8, ' ');
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json;
}

absl::Status WriteShards(const TensorSource& source, const fs::path& folder,
                         const WriteOptions& options) {
  int64_t total = 0, done = 0;
  for (const auto& [name, tensor] : source.tensors()) total += tensor.bytes;
  const std::vector<Shard> shards = CutIntoShards(source.tensors(), options.shard_bytes);
  std::vector<std::byte> buffer(kStepBytes);
  Metadata homes;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name = shards.size() == 1 ? kSingleFile
                                                : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                                                  i + 1, shards.size());
    Metadata metadata = i == 0 ? options.first_metadata : Metadata();
    metadata.insert(options.metadata.begin(), options.metadata.end());
    LS_RETURN_IF_ERROR(WriteFile(folder / name, [&](const Put& put) -> absl::Status {
      const std::string header = HeaderOf(shards[i], metadata);
      LS_RETURN_IF_ERROR(put(std::as_bytes(std::span(header))));
      for (const auto* entry : shards[i]) {
        const StoredTensor& tensor = entry->second;
        homes[entry->first] = name;
        for (int64_t at = 0; at < tensor.bytes; at += kStepBytes) {
          const auto step = std::span(buffer).first(std::min(kStepBytes, tensor.bytes - at));
          LS_RETURN_IF_ERROR(source.Read(tensor, at, step));
          LS_RETURN_IF_ERROR(put(step));
          LS_RETURN_IF_ERROR(options.progress(done += std::ssize(step), total));
        }
      }
      return absl::OkStatus();
    }));
  }
  LS_RETURN_IF_ERROR(source.Finish());
  if (shards.size() == 1) return absl::OkStatus();
  const std::string index = absl::StrFormat(R"({"metadata":{"total_size":%d},"weight_map":%s})",
                                            total, JsonObject(homes));
  return WriteFile(folder / kIndexFile,
                   [&](const Put& put) { return put(std::as_bytes(std::span(index))); });
}

absl::Status CopyInto(const fs::path& folder, const fs::path& original) {
  LS_ASSIGN_OR_RETURN(const auto file, InputFile::Open(original));
  return WriteFile(folder / original.filename(), [&](const Put& put) -> absl::Status {
    std::vector<std::byte> buffer;
    for (int64_t at = 0; at < file->size(); at += kStepBytes) {
      buffer.resize(std::min(kStepBytes, file->size() - at));
      LS_RETURN_IF_ERROR(file->Read(at, buffer));
      LS_RETURN_IF_ERROR(put(buffer));
    }
    return file->CheckUnchanged();
  });
}

// Moves all of the files or none. The one that a reader starts from goes last.
absl::Status MoveFiles(const fs::path& from, const fs::path& to) {
  std::vector<fs::path> names;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(from, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names, {},
                    [](const fs::path& name) { return name == kSingleFile || name == kIndexFile; });
  for (size_t i = 0; i < names.size() && !error; ++i) {
    fs::rename(from / names[i], to / names[i], error);
    for (size_t moved = 0; error && moved < i; ++moved) fs::remove(to / names[moved], ignored);
  }
  return error ? FileError(error.value(), to) : absl::OkStatus();
}

}  // namespace

std::string JsonString(const std::string& text) {
  std::string json = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') json += '\\';
    if (static_cast<unsigned char>(c) < ' ') {
      absl::StrAppendFormat(&json, "\\u%04x", static_cast<int>(c));
    } else {
      json += c;
    }
  }
  return json + '"';
}

absl::Status CheckVacant(const fs::path& folder) {
  std::error_code error;
  if (!fs::exists(fs::symlink_status(folder, error)) ||
      (fs::is_directory(folder, error) && fs::is_empty(folder, error))) {
    return absl::OkStatus();
  }
  return absl::AlreadyExistsError(
      absl::StrCat(ShownPath(folder), ": is in the way; give a new or an empty folder"));
}

absl::Status WriteCheckpoint(const TensorSource& source, const fs::path& folder,
                             const WriteOptions& options) {
  LS_RETURN_IF_ERROR(CheckVacant(folder));
  std::error_code error;
  fs::path target = fs::weakly_canonical(fs::absolute(folder, error), error);
  if (error) return FileError(error.value(), folder);
  if (!target.has_filename()) target = target.parent_path();
  fs::path existing = target;
  while (existing.has_relative_path() && !fs::exists(fs::symlink_status(existing, error))) {
    existing = existing.parent_path();
  }
  const bool inside = existing == target;
  const fs::path staging =
      absl::StrCat(target.native(), inside ? "/lockstep" : "", ".partial-", ::getpid());
  // The parents that are made here go again if they stay empty.
  const absl::Cleanup remove_parents = [&] {
    for (fs::path made = staging.parent_path(); made != existing; made = made.parent_path()) {
      ::rmdir(made.c_str());
    }
  };
  if (!fs::create_directories(staging, error)) {
    return FileError(error ? error.value() : EEXIST, staging);
  }
  const absl::Cleanup remove = [&] { fs::remove_all(staging, error); };
  for (const fs::path& file : options.other_files) LS_RETURN_IF_ERROR(CopyInto(staging, file));
  LS_RETURN_IF_ERROR(WriteShards(source, staging, options));
  if (inside) return MoveFiles(staging, target);
  fs::rename(staging, target, error);
  return error ? FileError(error.value(), folder) : absl::OkStatus();
}

}  // namespace lockstep
