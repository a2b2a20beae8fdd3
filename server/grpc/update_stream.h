#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <span>
#include <thread>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "lockstep/v1/control.grpc.pb.h"
#include "server/grpc/received.h"

namespace lockstep {

// The messages of one UpdateWeights call. No byte leaves before its chunk's checksum has held. The
// engine waits for an update, so a client that keeps a read waiting past `timeout` is cancelled.
class UpdateStream {
 public:
  using Reader = grpc::ServerReader<Received<v1::UpdateWeightsRequest>>;

  UpdateStream(grpc::ServerContext& call, Reader& reader, std::chrono::seconds timeout);

  absl::StatusOr<v1::Manifest> ReadManifest();
  // From now on, `report` learns when each wait for a message begins and ends.
  void ReportWaits(std::function<void(bool waiting)> report) { report_ = std::move(report); }
  // Skips forward to `position` in the chunks' bytes.
  absl::Status Read(int64_t position, std::span<std::byte> out);
  // Fails unless the chunks hold exactly `size` bytes.
  absl::Status Finish(int64_t size);
  // Tells the client that its buffers have been read, and fails unless it vouches for them.
  absl::Status AwaitConfirmation();
  bool cancelled() const { return call_.IsCancelled(); }

 private:
  // False at the end.
  absl::StatusOr<bool> Receive();
  absl::StatusOr<bool> NextChunk();
  absl::Status Reach(int64_t end);
  void Watch(const std::stop_token& stop);
  int64_t chunk_end() const { return chunk_start_ + std::ssize(message_.chunk().data()); }

  grpc::ServerContext& call_;
  Reader& reader_;
  const std::chrono::seconds timeout_;
  Received<v1::UpdateWeightsRequest> received_;
  v1::UpdateWeightsRequest& message_ = received_.message;
  int64_t chunk_start_ = 0;
  std::function<void(bool)> report_ = [](bool) {};

  Mutex mutex_;
  std::optional<std::chrono::steady_clock::time_point> deadline_ ABSL_GUARDED_BY(mutex_);
  bool timed_out_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread watchdog_;
};

}  // namespace lockstep
