// The tensors of a Hugging Face folder: model.safetensors, or the shards that its index names.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "loaders/tensor_source.h"

namespace lockstep {

class InputFile;

inline constexpr char kSingleFile[] = "model.safetensors";
inline constexpr char kIndexFile[] = "model.safetensors.index.json";

using Metadata = std::map<std::string, std::string>;

// Immutable once open, and safe to read from any thread.
class Checkpoint final : public TensorSource {
 public:
  // Reads and checks every header, so that a truncated shard is found before any tensor is read.
  // As in transformers, a shard's tensors count whether or not the index lists them. A folder with
  // the files of two saves is refused, since nothing says which is meant.
  static absl::StatusOr<std::unique_ptr<Checkpoint>> Open(const std::filesystem::path& folder);
  ~Checkpoint() override;

  const TensorMap& tensors() const override { return tensors_; }
  // Of all shards. Where they disagree, the first counts.
  const Metadata& metadata() const { return metadata_; }
  absl::Status Read(const StoredTensor& tensor, int64_t offset,
                    std::span<std::byte> out) const override;
  // Fails if the index or a shard has changed since Open.
  absl::Status Finish() const override;

 private:
  Checkpoint();
  absl::Status AddShard(const std::filesystem::path& path);
  absl::Status AddIndexedShards(const std::filesystem::path& index_path,
                                const std::map<std::string, std::string>& index);

  std::unique_ptr<InputFile> index_;  // may be null
  std::vector<std::unique_ptr<InputFile>> shards_;
  TensorMap tensors_;
  Metadata metadata_;
};

}  // namespace lockstep
