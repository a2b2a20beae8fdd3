#pragma once

#include <memory>
#include <vector>

#include "server/api/credentials.h"
#include "server/api/lifecycle.h"
#include "server/api/waiting_output.h"

namespace grpc {
class Channel;
class Server;
class Service;
}  // namespace grpc

namespace lockstep {

// Our two services, with gRPC's standard health and reflection services, which need no key.
class GrpcServer {
 public:
  // `lifecycle` must outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const ServerOptions& options,
                                                           const Credentials& credentials,
                                                           Lifecycle& lifecycle);
  // Gives the last replies a few seconds to reach their clients. Stop the engine first.
  ~GrpcServer();

  int port() const { return port_; }
  // To the same services, without a socket.
  std::shared_ptr<grpc::Channel> InProcessChannel() const;
  WaitingOutput& waiting_output() { return waiting_output_; }

 private:
  GrpcServer(const ServerOptions& options, Lifecycle& lifecycle);

  Lifecycle& lifecycle_;
  WaitingOutput waiting_output_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
};

}  // namespace lockstep
