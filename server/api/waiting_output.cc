#include "server/api/waiting_output.h"

#include <utility>

#include "base/status.h"
#include "server/api/replies.h"

namespace lockstep {

void WaitingOutput::Share::Resize(int64_t bytes) {
  const int64_t growth = bytes - std::exchange(bytes_, bytes);
  if (reply_.empty()) {
    total_.bytes_ += growth;
    return;
  }
  const MutexLock lock(total_.mutex_);
  const int64_t held = total_.replies_[reply_] += growth;
  if (held == 0) total_.replies_.erase(reply_);
  total_.bytes_ += growth;
}

absl::Status WaitingOutput::Share::CheckStart() const {
  if (total_.bytes_ <= total_.limit_) return absl::OkStatus();
  const MutexLock lock(total_.mutex_);
  if (total_.bytes_ <= total_.limit_) return absl::OkStatus();
  if (const auto own = total_.replies_.find(reply_); own != total_.replies_.end()) {
    LS_RETURN_IF_ERROR(CheckReplyFits(own->second, INT64_MAX, total_.limit_));
  }
  return TooMuch("all clients", "--max-total-output-mb", total_.limit_);
}

absl::Status WaitingOutput::Share::Check() const {
  constexpr int64_t kNextToNothing = 1 << 20;
  return bytes_ > kNextToNothing ? CheckStart() : absl::OkStatus();
}

absl::Status WaitingOutput::Share::CheckWhole() const {
  LS_RETURN_IF_ERROR(CheckReplyFits(bytes_, INT64_MAX, total_.limit_));
  return Check();
}

absl::Status WaitingOutput::TooMuch(const char* whom, const char* flag, int64_t limit) {
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the output that waits for %s passed %s, %d; ask for less, or stream it and keep reading",
      whom, flag, limit >> 20));
}

}  // namespace lockstep
