// The weight deltas that slime and Miles publish.
//
// A delta is a folder like a checkpoint's, whose index has `delta_encoding` in its metadata. Each
// of its tensors is a zstd frame, and the shard's metadata has the XXH3-128, BLAKE3 or Adler-32 of
// the tensor's new bytes. With "xor" the frame holds old ^ new. With "overwrite" it holds a count,
// that many positions, and a byte for each; the numbers are little-endian and of 32 bits.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "loaders/checkpoint.h"

namespace lockstep {

class WeightDelta {
 public:
  // Nothing if the folder holds no delta, and so should be a whole checkpoint.
  static absl::StatusOr<std::optional<WeightDelta>> Open(const std::filesystem::path& folder,
                                                         int64_t version);

  // Fails if `old` lacks a tensor that this changes.
  absl::Status CheckNames(const Checkpoint& old) const;
  // Patches `file`, the one shard of `old`, in place and on several threads. CheckNames must have
  // passed. After an error the file is partially updated.
  absl::Status Apply(const Checkpoint& old, const std::filesystem::path& file) const;

 private:
  // `bytes` are the tensor's old ones.
  absl::Status Patch(const std::string& name, std::vector<std::byte>& bytes) const;

  std::string shown_path_;
  bool overwrites_ = false;
  std::string (*checksum_)(const std::vector<std::byte>&) = nullptr;  // in hex
  std::unique_ptr<Checkpoint> frames_;                                // null if nothing changed
};

}  // namespace lockstep
