// The HTTP port: health and metrics, and the routes of SGLang and vLLM.
#pragma once

#include <memory>

#include "server/api/lifecycle.h"
#include "server/http/transport.h"

namespace grpc {
class Channel;
}

namespace lockstep::http {

struct Api;

class Front {
 public:
  // `channel` leads to the daemon's gRPC services. They and the references must outlive the front.
  static absl::StatusOr<std::unique_ptr<Front>> Start(const ServerOptions& options,
                                                      const Credentials& credentials,
                                                      const Lifecycle& lifecycle,
                                                      std::shared_ptr<grpc::Channel> channel,
                                                      WaitingOutput& waiting);
  // Gives the last replies a few seconds to reach their clients. Stop the engine first.
  ~Front();

  int port() const { return server_->port(); }

 private:
  Front(const ServerOptions& options, Credentials credentials);
  void Handle(std::unique_ptr<Exchange> exchange);

  const Credentials credentials_;
  const bool checks_host_;
  std::unique_ptr<Server> server_;
  std::unique_ptr<Api>
      api_;  // Its threads may still be leaving the server's code, so it goes first.
};

}  // namespace lockstep::http
