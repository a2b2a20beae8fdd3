// The output that waits for clients, over gRPC and HTTP together: --max-total-output-mb.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "base/mutex.h"

namespace lockstep {

// Thread-safe.
class WaitingOutput {
 public:
  // The metadata by which HTTP tells the daemon's gRPC calls the reply that it gathers from them.
  static constexpr const char* kReplyKey = "lockstep-reply";

  // One call's part, which is given back when it is destroyed. It is for one thread at a time, and
  // must not outlive the total. Shares that name the same `reply` are parts of it.
  class Share {
   public:
    explicit Share(WaitingOutput& total, std::string reply = "")
        : total_(total), reply_(std::move(reply)) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { Resize(0); }

    int64_t bytes() const { return bytes_; }
    const std::string& reply() const { return reply_; }
    void Resize(int64_t bytes);
    // Whether the call may start. If its reply alone passes the limit, it never could.
    absl::Status CheckStart() const;
    // Whether the call may keep what it has grown to. One that holds next to nothing always may.
    absl::Status Check() const;
    // The same for a reply that was made at once, and may be too large by itself.
    absl::Status CheckWhole() const;

   private:
    WaitingOutput& total_;
    const std::string reply_;
    int64_t bytes_ = 0;
  };

  explicit WaitingOutput(int64_t limit) : limit_(limit) {}

  int64_t limit() const { return limit_; }

  static absl::Status TooMuch(const char* whom, const char* flag, int64_t limit);

 private:
  const int64_t limit_;
  std::atomic<int64_t> bytes_ = 0;

  Mutex mutex_;  // also keeps `bytes_` in step with `replies_`
  std::map<std::string, int64_t> replies_
      ABSL_GUARDED_BY(mutex_);  // the bytes of those that have any
};

}  // namespace lockstep
