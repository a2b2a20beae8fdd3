#include "server/grpc/update_sources.h"

#include "base/status.h"
#include "loaders/input_file.h"
#include "loaders/safetensors.h"

namespace lockstep {
namespace {

// Far above any model, and far enough below 2^63 that a message full of tensors cannot overflow.
constexpr int64_t kLargestTensorBytes = int64_t{1} << 40;
constexpr int kLargestRank = 8;
constexpr int kMostBuffers = 1 << 16;
constexpr size_t kMostRefusalBytes = 2000;  // A status must fit gRPC's metadata.

struct SharedBuffer {
  int64_t size = 0;
  std::function<absl::Status(int64_t position, std::span<std::byte> out)> read;
  const std::byte* on_device = nullptr;  // for as long as `read` lasts
};

absl::StatusOr<SharedBuffer> Open(const v1::SharedBuffer& buffer, Backend& backend) {
  if (buffer.has_cuda_ipc_handle()) {
    LS_ASSIGN_OR_RETURN(Interconnect * ipc, backend.interconnect("CUDA IPC"));
    LS_ASSIGN_OR_RETURN(ImportedBuffer imported, ipc->Import(buffer.cuda_ipc_handle()));
    const auto* start = static_cast<const std::byte*>(imported.memory.get());
    const auto read = [&backend, memory = std::shared_ptr<void>(std::move(imported.memory))](
                          int64_t position, std::span<std::byte> out) {
      backend.device().Download(out.data(), static_cast<char*>(memory.get()) + position,
                                out.size());
      return backend.device().Synchronize();
    };
    return SharedBuffer{static_cast<int64_t>(imported.bytes), read, start};
  }
  LS_ASSIGN_OR_RETURN(const std::shared_ptr<InputFile> file,
                      InputFile::OpenSharedMemory(buffer.shared_memory()));
  return SharedBuffer{file->size(), std::bind_front(&InputFile::Read, file)};
}

absl::StatusOr<StoredTensor> Sized(const v1::TensorInfo& info) {
  if (info.shape_size() > kLargestRank) return Invalid("over %d dimensions", kLargestRank);
  StoredTensor tensor{.dtype = info.dtype(), .shape = {info.shape().begin(), info.shape().end()}};
  LS_ASSIGN_OR_RETURN(tensor.bytes, StoredBytes(tensor));
  if (tensor.bytes > kLargestTensorBytes) return Invalid("over 2^40 bytes");
  return tensor;
}

class ManifestSource final : public TensorSource {
 public:
  // With no buffers, the bytes come from the stream.
  ManifestSource(std::vector<SharedBuffer> buffers, UpdateStream& stream)
      : buffers_(std::move(buffers)), stream_(stream) {}

  // Returns the problem, if there is one.
  std::string Add(const v1::TensorInfo& info) {
    const auto [place, fresh] = tensors_.try_emplace(info.name());
    if (!fresh) return "listed twice";
    absl::StatusOr<StoredTensor> sized = Sized(info);
    if (!sized.ok()) return std::string(sized.status().message());
    StoredTensor& tensor = place->second = *std::move(sized);

    if (sequential()) {
      tensor.file_offset = std::exchange(streamed_, streamed_ + tensor.bytes);
      return info.buffer() == 0 && info.offset() == 0 ? "" : "an offset needs a shared buffer";
    }
    if (info.buffer() < 0 || info.buffer() >= std::ssize(buffers_)) return "no such buffer";
    if (info.offset() < 0 || info.offset() > buffers_[info.buffer()].size - tensor.bytes) {
      return "lies outside its buffer";
    }
    tensor.shard = info.buffer();
    tensor.file_offset = info.offset();
    return "";
  }

  const TensorMap& tensors() const override { return tensors_; }
  bool sequential() const override { return buffers_.empty(); }

  absl::Status Read(const StoredTensor& tensor, int64_t offset,
                    std::span<std::byte> out) const override {
    const int64_t position = tensor.file_offset + offset;
    return sequential() ? stream_.Read(position, out) : buffers_[tensor.shard].read(position, out);
  }

  const std::byte* DeviceAddress(const StoredTensor& tensor) const override {
    const std::byte* start = sequential() ? nullptr : buffers_[tensor.shard].on_device;
    return start != nullptr ? start + tensor.file_offset : nullptr;
  }

  absl::Status Finish() const override {
    if (sequential()) return stream_.Finish(streamed_);
    if (!stream_.cancelled()) return absl::OkStatus();
    return absl::CancelledError("the call ended early, so its buffers may have changed");
  }

 private:
  const std::vector<SharedBuffer> buffers_;
  UpdateStream& stream_;
  TensorMap tensors_;
  int64_t streamed_ = 0;
};

// The tensors of a broadcast are only listed, and cannot be read from the result. Faults of single
// tensors go to `problems`.
absl::StatusOr<std::unique_ptr<TensorSource>> OpenManifest(const v1::Manifest& manifest,
                                                           UpdateStream& stream, Backend& backend,
                                                           TensorProblems& problems) {
  if (manifest.buffers_size() > kMostBuffers) {
    return Invalid("buffers has %d entries; the limit is %d", manifest.buffers_size(),
                   kMostBuffers);
  }
  if (manifest.has_broadcast() && manifest.buffers_size() > 0) {
    return Invalid("broadcast and buffers are both given; give one");
  }
  const int64_t packed = manifest.broadcast().packed_bytes();
  if (packed < 0) return Invalid("packed_bytes is negative");
  if (manifest.broadcast().split_tensors() && (packed == 0 || packed % Packing::kAlignment != 0)) {
    return Invalid("packed_bytes is %d; split_tensors needs a positive multiple of %d", packed,
                   Packing::kAlignment);
  }
  std::vector<SharedBuffer> buffers;
  for (const v1::SharedBuffer& buffer : manifest.buffers()) {
    absl::StatusOr<SharedBuffer> opened = Open(buffer, backend);
    LS_RETURN_IF_ERROR(WithContext(opened.status(), absl::StrCat("buffers[", buffers.size(), "]")));
    buffers.push_back(*std::move(opened));
  }
  if (manifest.confirm_buffers()) {
    if (buffers.empty()) return Invalid("confirm_buffers needs buffers");
  } else if (!buffers.empty() || manifest.has_broadcast()) {
    LS_RETURN_IF_ERROR(stream.Finish(0));
  }
  auto source = std::make_unique<ManifestSource>(std::move(buffers), stream);
  for (const v1::TensorInfo& info : manifest.tensors()) {
    if (const std::string problem = source->Add(info); !problem.empty()) {
      problems.Add(info.name(), problem);
    }
  }
  return source;
}

Packing PackingOf(const v1::Broadcast& broadcast) {
  return {broadcast.packed_bytes(), broadcast.split_tensors()};
}

// Receives the broadcasts of a refused update, so that the trainer's calls return. If their sizes
// are unknown it leaves the group, where the next update would take them for its own.
void DropBroadcasts(Executor& executor, const v1::Manifest& manifest) {
  const std::string& group = manifest.broadcast().group_name();
  TensorMap tensors;  // under names that no model has
  int64_t offset = 0;
  for (const v1::TensorInfo& info : manifest.tensors()) {
    absl::StatusOr<StoredTensor> tensor = Sized(info);
    if (!tensor.ok()) return executor.LeaveBroadcast(group);
    tensor->file_offset = std::exchange(offset, offset + tensor->bytes);
    tensors.emplace(absl::StrCat("#", tensors.size()), *std::move(tensor));
  }
  const WriteRules rules{.partial = true, .admit = [](auto&) { return absl::CancelledError(); }};
  executor.WriteWeightsByBroadcast(group, tensors, PackingOf(manifest.broadcast()), rules)
      .IgnoreError();
}

}  // namespace

absl::Status WriteManifest(Executor& executor, const v1::Manifest& manifest, UpdateStream& stream,
                           WriteRules rules) {
  LS_ASSIGN_OR_RETURN(const auto source,
                      OpenManifest(manifest, stream, executor.worker().backend(), rules.problems));
  if (!manifest.has_broadcast()) {
    LS_RETURN_IF_ERROR(executor.WriteWeights(*source, rules));
    return manifest.confirm_buffers() ? stream.AwaitConfirmation() : absl::OkStatus();
  }
  const v1::Broadcast& broadcast = manifest.broadcast();
  if (!broadcast.nccl_unique_id().empty() &&
      broadcast.nccl_unique_id() != executor.worker().TrainerId(broadcast.group_name())) {
    return absl::FailedPreconditionError(
        "the daemon is not in this broadcast's group; join it again");
  }
  if (absl::Status refusal = broadcast.refusal().empty()
                                 ? rules.problems.status()
                                 : Invalid("%s", broadcast.refusal().substr(0, kMostRefusalBytes));
      !refusal.ok()) {
    DropBroadcasts(executor, manifest);
    return refusal;
  }
  return executor.WriteWeightsByBroadcast(broadcast.group_name(), source->tensors(),
                                          PackingOf(broadcast), rules);
}

}  // namespace lockstep
