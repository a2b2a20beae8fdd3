// The gRPC streams between rank 0 and the others. They carry the runtime's messages, and their
// pings find a rank that has died or stopped, even while none is due.
#pragma once

#include <functional>
#include <memory>

#include "runtime/parallel/group.h"
#include "server/api/options.h"

namespace lockstep {

class RankLinks {
 public:
  // They are called on any thread.
  struct Events {
    std::function<void(const absl::Status&)> lost;
    std::function<void()> drain;
  };

  // Rank 0 listens, and the others will connect. The options must outlive it.
  static absl::StatusOr<std::unique_ptr<RankLinks>> OfLeader(const RankOptions& options,
                                                             Events events);
  static std::unique_ptr<RankLinks> OfFollower(const RankOptions& options, Events events);
  virtual ~RankLinks() = default;

  // At which rank 0 listens.
  virtual int port() const = 0;
  // Waits for the other end of each, and returns Group::Options::links.
  virtual absl::StatusOr<std::vector<std::shared_ptr<Link>>> Join() = 0;
  // Makes rank 0 drain. Any thread may call it.
  virtual void Drain() = 0;
};

}  // namespace lockstep
