#include "loaders/delta.h"

#include <zlib.h>
#include <zstd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "base/hash.h"
#include "base/status.h"
#include "loaders/blake3.h"
#include "loaders/input_file.h"
#include "loaders/json_file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Bytes = std::vector<std::byte>;

constexpr int kThreads = 4;  // A pull overlaps generation, and each holds a whole tensor twice.

absl::StatusOr<Bytes> Decompress(const Bytes& frame, size_t most) {
  const auto size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  if (size > most) return Invalid("it is no zstd frame that states a size of at most %d", most);
  Bytes plain(size);
  const size_t outcome = ZSTD_decompress(plain.data(), plain.size(), frame.data(), frame.size());
  if (ZSTD_isError(outcome)) return Invalid("zstd: %s", ZSTD_getErrorName(outcome));
  return plain;
}

absl::Status Xor(const Bytes& change, Bytes& bytes) {
  if (change.size() != bytes.size()) {
    return Invalid("it has %d bytes, and the checkpoint's %d", change.size(), bytes.size());
  }
  std::ranges::transform(bytes, change, bytes.begin(), std::bit_xor());
  return absl::OkStatus();
}

absl::Status Overwrite(const Bytes& change, Bytes& bytes) {
  const auto number = [&](size_t index) {
    uint32_t value = 0;
    std::memcpy(&value, &change[4 * index], 4);
    return size_t{value};
  };
  if (change.size() < 4 || change.size() != 4 + 5 * number(0)) {
    return Invalid("its %d bytes do not fit its count of changes", change.size());
  }
  for (size_t i = 0, count = number(0); i < count; ++i) {
    const size_t position = number(1 + i);
    if (position >= bytes.size()) {
      return Invalid("it changes byte %d of %d", position, bytes.size());
    }
    bytes[position] = change[4 + 4 * count + i];
  }
  return absl::OkStatus();
}

std::string HexAdler32(const Bytes& bytes) {
  return absl::StrFormat("%08x",
                         adler32_z(1, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

std::string HexBlake3(const Bytes& bytes) { return HexDigest(Blake3(bytes)); }

std::string HexXxh3(const Bytes& bytes) {
  Hasher hasher;
  hasher.Add(bytes);
  return HexDigest(hasher.Digest());
}

}  // namespace

absl::StatusOr<std::optional<WeightDelta>> WeightDelta::Open(const fs::path& folder,
                                                             int64_t version) {
  using nlohmann::json;
  const absl::StatusOr<json> index = ReadJsonFile(folder / kIndexFile);
  if (absl::IsNotFound(index.status())) return std::nullopt;
  LS_RETURN_IF_ERROR(index.status());
  const json metadata = index->value("metadata", json());
  if (!metadata.contains("delta_encoding")) return std::nullopt;

  WeightDelta delta;
  delta.shown_path_ = ShownPath(folder);
  const std::map<std::string, std::vector<std::string>> accepted = {
      {"delta_encoding", {"xor", "overwrite"}},
      {"compression_format", {"zstd"}},
      {"checksum_format", {"xxh3-128", "blake3", "adler32"}},
      {"base_version", {absl::StrFormat("%06d", version - 1)}}};
  for (const auto& [key, values] : accepted) {
    const json given = metadata.value(key, json());
    if (given.is_string() && std::ranges::count(values, given.get<std::string>()) > 0) continue;
    return Invalid("%s: %s is %s; expected \"%s\"", delta.shown_path_, key,
                   Quoted(given.is_string() ? given.get<std::string>() : given.dump()),
                   absl::StrJoin(values, "\" or \""));
  }
  delta.overwrites_ = metadata["delta_encoding"] == "overwrite";
  delta.checksum_ = HexXxh3;
  if (metadata["checksum_format"] == "blake3") delta.checksum_ = HexBlake3;
  if (metadata["checksum_format"] == "adler32") delta.checksum_ = HexAdler32;
  if (index->value("weight_map", json()) != json::object()) {
    LS_ASSIGN_OR_RETURN(delta.frames_, Checkpoint::Open(folder));
  }
  return delta;
}

absl::Status WeightDelta::Patch(const std::string& name, Bytes& bytes) const {
  const StoredTensor& stored = frames_->tensors().at(name);
  Bytes frame(stored.bytes);
  LS_RETURN_IF_ERROR(frames_->Read(stored, 0, frame));
  LS_ASSIGN_OR_RETURN(const Bytes change, Decompress(frame, 4 + 5 * bytes.size()));
  LS_RETURN_IF_ERROR((overwrites_ ? Overwrite : Xor)(change, bytes));
  const auto checksum = frames_->metadata().find(name);
  if (checksum == frames_->metadata().end()) return Invalid("it has no checksum");
  if (checksum->second == checksum_(bytes)) return absl::OkStatus();
  return absl::DataLossError(
      "the result does not match its checksum; the trainer must start from the daemon's --model");
}

absl::Status WeightDelta::CheckNames(const Checkpoint& old) const {
  if (frames_ == nullptr) return absl::OkStatus();
  for (const auto& [name, frame] : frames_->tensors()) {
    if (old.tensors().contains(name)) continue;
    return Invalid("%s: the checkpoint has no tensor %s", shown_path_, Quoted(name));
  }
  return absl::OkStatus();
}

absl::Status WeightDelta::Apply(const Checkpoint& old, const fs::path& file) const {
  if (frames_ == nullptr) return absl::OkStatus();
  std::vector<std::string> names;
  for (const auto& [name, frame] : frames_->tensors()) names.push_back(name);

  std::atomic<size_t> next = 0;
  const auto work = [&]() -> absl::Status {
    std::fstream output(file, std::ios::in | std::ios::out | std::ios::binary);
    for (size_t i = next++; i < names.size() && output; i = next++) {
      const StoredTensor& tensor = old.tensors().at(names[i]);
      Bytes bytes(tensor.bytes);
      LS_RETURN_IF_ERROR(old.Read(tensor, 0, bytes));
      LS_RETURN_IF_ERROR(WithContext(Patch(names[i], bytes),
                                     absl::StrCat(shown_path_, ": tensor ", Quoted(names[i]))));
      output.seekp(tensor.file_offset).write(reinterpret_cast<char*>(bytes.data()), tensor.bytes);
    }
    return output.flush() ? absl::OkStatus() : absl::ErrnoToStatus(errno, ShownPath(file));
  };
  std::array<std::future<absl::Status>, kThreads> threads;
  for (auto& thread : threads) thread = std::async(std::launch::async, work);
  absl::Status outcome;
  for (auto& thread : threads) outcome.Update(thread.get());
  outcome.Update(frames_->Finish());
  return outcome;
}

}  // namespace lockstep
