#include "server/grpc/update_stream.h"

#include <algorithm>

#include "base/hash.h"
#include "base/status.h"

namespace lockstep {

using Clock = std::chrono::steady_clock;

UpdateStream::UpdateStream(grpc::ServerContext& call, Reader& reader, std::chrono::seconds timeout)
    : call_(call),
      reader_(reader),
      timeout_(timeout),
      watchdog_([this](const std::stop_token& stop) { Watch(stop); }) {}

absl::StatusOr<v1::Manifest> UpdateStream::ReadManifest() {
  LS_ASSIGN_OR_RETURN(const bool received, Receive());
  if (!received || !message_.has_manifest()) {
    return Invalid("the first message must be a manifest");
  }
  return std::move(*message_.mutable_manifest());
}

absl::Status UpdateStream::Read(int64_t position, std::span<std::byte> out) {
  while (!out.empty()) {
    LS_RETURN_IF_ERROR(Reach(position + 1));
    const auto bytes =
        std::as_bytes(std::span(message_.chunk().data())).subspan(position - chunk_start_);
    const size_t count = std::min(bytes.size(), out.size());
    std::copy_n(bytes.begin(), count, out.begin());
    out = out.subspan(count);
    position += static_cast<int64_t>(count);
  }
  return absl::OkStatus();
}

absl::Status UpdateStream::Finish(int64_t size) {
  LS_RETURN_IF_ERROR(Reach(size));
  for (bool more = true; more;) {
    if (chunk_end() > size) {
      return Invalid("the chunks hold more than the manifest's %d bytes", size);
    }
    LS_ASSIGN_OR_RETURN(more, NextChunk());
  }
  return absl::OkStatus();
}

absl::Status UpdateStream::AwaitConfirmation() {
  reader_.SendInitialMetadata();
  LS_ASSIGN_OR_RETURN(const bool received, Receive());
  if (received && message_.has_chunk()) return Finish(0);
  return absl::DataLossError("the client did not confirm that its buffers stayed as they were");
}

absl::Status UpdateStream::Reach(int64_t end) {
  while (chunk_end() < end) {
    LS_ASSIGN_OR_RETURN(const bool more, NextChunk());
    if (more) continue;
    const MutexLock lock(mutex_);
    return absl::DataLossError(
        absl::StrFormat("the stream %s after %d bytes",
                        timed_out_ ? "passed --update-idle-seconds" : "ended", chunk_start_));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> UpdateStream::NextChunk() {
  chunk_start_ = chunk_end();
  LS_ASSIGN_OR_RETURN(const bool received, Receive());
  if (!received) return false;
  if (!message_.has_chunk()) return Invalid("every message after the manifest must be a chunk");
  const v1::Chunk& chunk = message_.chunk();
  if (Checksum(std::as_bytes(std::span(chunk.data())), chunk_start_) == chunk.checksum()) {
    return true;
  }
  return absl::DataLossError(
      absl::StrFormat("the chunk at byte %d does not match its checksum", chunk_start_));
}

absl::StatusOr<bool> UpdateStream::Receive() {
  mutex_.Lock();
  deadline_ = Clock::now() + timeout_;
  mutex_.Unlock();
  report_(true);
  const bool received = reader_.Read(&received_);
  report_(false);
  const MutexLock lock(mutex_);
  deadline_.reset();
  LS_RETURN_IF_ERROR(received_.status);
  return received;
}

void UpdateStream::Watch(const std::stop_token& stop) {
  for (Clock::duration left = timeout_; SleepUnlessStopped(stop, left);) {
    const MutexLock lock(mutex_);
    left = deadline_ ? *deadline_ - Clock::now() : timeout_;
    timed_out_ = left <= Clock::duration::zero();
    if (timed_out_) return call_.TryCancel();
  }
}

}  // namespace lockstep
