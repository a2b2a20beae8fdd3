// A Link over one gRPC stream, and the settings that both of its ends share.
#pragma once

#include <grpcpp/grpcpp.h>

#include <deque>
#include <utility>

#include "base/mutex.h"
#include "base/status.h"
#include "lockstep/internal/ranks.grpc.pb.h"
#include "server/cluster/rank_links.h"

namespace lockstep {

inline constexpr std::chrono::minutes kJoinTime(10);
inline constexpr std::pair<const char*, int> kChannelArguments[] = {
    {GRPC_ARG_KEEPALIVE_TIME_MS, 2000},
    {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 12000},
    {"grpc.http2.ping_timeout_ms", 12000},  // It takes the place of the last from gRPC 1.59 on.
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
    {GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000},
    {GRPC_ARG_ENABLE_HTTP_PROXY, 0},
    {GRPC_ARG_ALLOW_REUSEPORT, 0}};

class StreamLink final : public Link {
 public:
  using Reader = grpc::internal::ReaderInterface<internal::RankMessage>;
  using Writer = grpc::internal::WriterInterface<internal::RankMessage>;

  StreamLink(int peer, Writer& writer) : peer_(peer), writer_(&writer) {}

  // Reads until the stream ends. It is not used afterwards.
  void Pump(Reader& reader, const RankLinks::Events& events) {
    std::string bytes;
    for (internal::RankMessage message; reader.Read(&message);) {
      if (message.drain()) events.drain();
      bytes += message.has_data() ? message.data() : message.part();
      if (!message.has_data()) continue;
      const MutexLock lock(mutex_);
      changed_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        return inbox_.size() < kMostWaiting || ended_;
      });
      inbox_.push_back(std::exchange(bytes, {}));
      changed_.NotifyAll();
    }
    End();
    events.lost(Lost());
    const MutexLock lock(write_mutex_);
    writer_ = nullptr;
  }

  void End() {
    const MutexLock lock(mutex_);
    ended_ = true;
    changed_.NotifyAll();
  }

  void Write(const internal::RankMessage& message) {
    const MutexLock lock(write_mutex_);
    if (writer_ != nullptr) writer_->Write(message);
  }

  void Send(const std::string& bytes) override {
    internal::RankMessage message;
    size_t sent = 0;
    for (; bytes.size() - sent > kPartBytes; sent += kPartBytes) {
      message.set_part(bytes.data() + sent, kPartBytes);
      Write(message);
    }
    message.set_data(bytes.data() + sent, bytes.size() - sent);
    Write(message);
  }

  absl::StatusOr<std::string> Receive() override {
    const MutexLock lock(mutex_);
    changed_.Wait(
        mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !inbox_.empty() || ended_; });
    if (inbox_.empty()) return Lost();
    std::string bytes = std::move(inbox_.front());
    inbox_.pop_front();
    changed_.NotifyAll();
    return bytes;
  }

 private:
  // A step's logits may be more than a protobuf message holds.
  static constexpr size_t kPartBytes = 1 << 20;
  static constexpr size_t kMostWaiting = 16;  // messages

  absl::Status Lost() const {
    return absl::UnavailableError(absl::StrCat("rank ", peer_, " has ended or does not answer"));
  }

  const int peer_;
  Mutex write_mutex_;
  Writer* writer_ ABSL_GUARDED_BY(write_mutex_);
  Mutex mutex_;
  std::deque<std::string> inbox_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  CondVar changed_;
};

}  // namespace lockstep
