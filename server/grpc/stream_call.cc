#include <algorithm>
#include <list>

#include "base/mutex.h"
#include "server/grpc/engine_call.h"

namespace lockstep {
namespace {

// A stream's backlog is cut into messages of about this size. Clients refuse 4 MB by default.
constexpr int64_t kMessageBytes = 1 << 20;
// A message as small as this is used again, so that a token allocates next to nothing.
constexpr int64_t kSpareBytes = 4 << 10;

// One write is in flight at a time. Deltas that arrive meanwhile are joined, so a slow client gets
// fewer, larger messages and never holds up the engine.
class StreamCall final : public GeneratingCall<grpc::ServerWriteReactor<v1::GenerateResponse>> {
 public:
  StreamCall(CallContext context, int64_t min_message_bytes)
      : GeneratingCall(std::move(context)), min_message_bytes_(min_message_bytes) {}

  absl::Status Deliver(const Delta& delta) override {
    const MutexLock lock(mutex_);
    if (broken_) return absl::CancelledError("the client has gone");
    if (absl::Status full = Hold(BytesOf(delta)); !full.ok() && !IsAbort(delta)) {
      // A client that gathers a whole reply has asked for more than it could be given at once.
      absl::Status never = CheckFits(min_message_bytes_ > 0 ? held_bytes() : BytesOf(delta));
      int64_t dropped = BytesOf(delta);
      for (const ReplyBuilder& message : std::exchange(backlog_, {})) dropped += message.bytes();
      Hold(-dropped).IgnoreError();
      return never.ok() ? full : never;
    }
    if (BytesOf(delta) > message_bytes()) {
      InPieces(delta, message_bytes(), model().spec,
               [this](const Delta& piece) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { Queue(piece); });
    } else {
      Queue(delta);
    }
    // A step goes on after an accepted draft, and all its tokens are to share one message.
    mid_step_ = delta.draft_accepted && delta.finish_reason == FinishReason::kNone;
    if (HasMessage()) AdvanceSoon();
    return absl::OkStatus();
  }

  void Close(absl::Status status) override {
    const MutexLock lock(mutex_);
    closed_ = std::move(status);
    AdvanceSoon();
  }

  void OnWriteDone(bool ok) override {
    MutexLock lock(mutex_);
    Hold(-in_flight_.front().bytes()).IgnoreError();
    spare_.clear();
    if (in_flight_.front().bytes() <= kSpareBytes) {
      in_flight_.front().Clear();
      spare_.swap(in_flight_);
    }
    in_flight_.clear();
    broken_ |= !ok;
    lock.Unlock();
    Advance();
  }

 private:
  int64_t message_bytes() const {
    if (min_message_bytes_ <= 0) return kMessageBytes;
    return std::clamp(min_message_bytes_, kMessageBytes / 16, kMessageBytes);
  }

  void Queue(const Delta& delta) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (backlog_.empty() || backlog_.back().bytes() + BytesOf(delta) > message_bytes()) {
      if (!backlog_.empty()) Hold(-backlog_.back().Pack()).IgnoreError();
      if (spare_.empty()) spare_.emplace_back();
      backlog_.splice(backlog_.end(), spare_);
    }
    backlog_.back().Add(delta, prompt_);
  }

  // Whether one is ready to be sent.
  bool HasMessage() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (backlog_.size() != 1) return !backlog_.empty();
    return closed_ || (!mid_step_ && backlog_.front().bytes() >= min_message_bytes_);
  }

  void AdvanceSoon() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (std::exchange(busy_, true)) return;
    workers().HandOff(0, [this] { Advance(); });
  }

  // Calls gRPC without the lock, since after Finish another thread may delete this call.
  void Advance() {
    MutexLock lock(mutex_);
    if (HasMessage() && !broken_) {
      in_flight_.splice(in_flight_.end(), backlog_, backlog_.begin());
      ReplyBuilder& message = in_flight_.front();
      lock.Unlock();
      StartWrite(&message.Finish());
    } else if (closed_) {
      grpc::Status status = ToGrpc(*closed_);
      lock.Unlock();
      Finish(std::move(status));
    } else {
      busy_ = false;
    }
  }

  const int64_t min_message_bytes_;
  Mutex mutex_;
  std::list<ReplyBuilder> backlog_ ABSL_GUARDED_BY(mutex_);
  std::list<ReplyBuilder> in_flight_ ABSL_GUARDED_BY(mutex_);  // one or none, as is the next
  std::list<ReplyBuilder> spare_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;      // a write or the end is under way
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;    // the client has gone
  bool mid_step_ ABSL_GUARDED_BY(mutex_) = false;  // the last delta's sample has more coming
  std::optional<absl::Status> closed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

grpc::ServerWriteReactor<v1::GenerateResponse>* StartGenerateStream(
    CallContext context, const v1::GenerateRequest& request) {
  return (new StreamCall(std::move(context), request.min_message_bytes()))->Generate(request);
}

}  // namespace lockstep
