// Calls to the daemon's own gRPC services, inside the process. HTTP routes run their jobs through
// these alone, so keys, limits, cancellation and results are gRPC's by construction.
#pragma once

#include <google/protobuf/message.h>

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"

namespace grpc {
class Channel;
}

namespace lockstep::http {

// One request, and any number of responses. The functions run on gRPC's threads.
struct Rpc {
  std::string method;  // "Inference/Generate"
  std::string authorization;
  std::shared_ptr<const google::protobuf::Message> request;
  std::shared_ptr<google::protobuf::Message> response;
  // For a stream, or null. The next response is read when it calls `go_on`.
  std::function<void(std::function<void()> go_on)> on_response;
  std::function<void(absl::Status)> on_done;
  std::string reply;  // as in WaitingOutput::Share
};

// Returns a function that cancels the call. That may outlive it.
std::function<void()> StartRpc(const std::shared_ptr<grpc::Channel>& channel, Rpc rpc);

}  // namespace lockstep::http
