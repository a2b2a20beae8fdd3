// The ranks that serve one model, as one of them sees it. Rank 0 leads: it has the engine, and
// tells the others what to do. One thread at a time may use a group.
#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "base/status.h"
#include "runtime/parallel/layout.h"
#include "runtime/parallel/message.h"
#include "runtime/parallel/watchdog.h"

namespace lockstep {

// Ordered messages between rank 0 and one other.
class Link {
 public:
  virtual ~Link() = default;

  // If the peer has gone, the next Receive says so.
  virtual void Send(const std::string& bytes) = 0;
  virtual absl::StatusOr<std::string> Receive() = 0;
};

class Group {
 public:
  struct Options {
    ParallelLayout layout;
    // Rank 0 has one for each other rank, in order, and they have one each.
    std::vector<std::shared_ptr<Link>> links;
    std::string address;                 // at which the others reach this host
    std::chrono::seconds timeout{};      // with a collective
    std::shared_ptr<Watchdog> watchdog;  // null: one rank, which exchanges nothing
  };

  Group() = default;
  explicit Group(Options options) : options_(std::move(options)) {}

  const Options& options() const { return options_; }
  const ParallelLayout& layout() const { return options_.layout; }
  int rank() const { return layout().rank; }
  int size() const { return layout().size(); }
  bool leads() const { return rank() == 0; }
  bool exchanges() const { return options_.watchdog != nullptr; }

  // Runs `work`, which ends every rank unless it returns or calls Progress within `timeout`.
  template <typename Work>
  auto Watched(const Work& work) {
    if (!exchanges()) return work();
    const auto watch = options_.watchdog->Watch(options_.timeout);
    return work();
  }
  void Progress() {
    if (exchanges()) options_.watchdog->Restart(options_.timeout);
  }

  // Between rank 0 and another.
  template <typename... Values>
  void Send(int peer, const Values&... values) {
    LinkTo(peer).Send(Message::Of(values...));
  }
  template <typename... Values>
  absl::Status Receive(int peer, Values&&... values) {
    LS_ASSIGN_OR_RETURN(Message message, Next(peer));
    return message.Take(values...);
  }
  absl::StatusOr<Message> Next(int peer);

  // From rank 0 to all.
  template <typename... Values>
  void Tell(const Values&... values) {
    for (int peer = 1; peer < size(); ++peer) Send(peer, values...);
  }

  // Every rank calls the rest, in one order.
  template <typename T>
  absl::StatusOr<std::vector<T>> AllGather(const T& mine) {
    std::vector<T> all(size(), mine);
    if (!leads()) {
      Send(0, mine);
      LS_RETURN_IF_ERROR(Receive(0, all));
      return all;
    }
    for (int peer = 1; peer < size(); ++peer) LS_RETURN_IF_ERROR(Receive(peer, all[peer]));
    Tell(all);
    return all;
  }
  // The first rank's failure, if any has one.
  absl::Status Agree(const absl::Status& mine);
  // Fails by the name of the first fact in which a rank differs from rank 0.
  absl::Status Compare(const std::vector<std::pair<std::string, std::string>>& facts);

 private:
  Link& LinkTo(int peer) const { return *options_.links[leads() ? peer - 1 : 0]; }

  const Options options_;
};

}  // namespace lockstep
