#pragma once

#include <grpcpp/impl/codegen/server_callback_handlers.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/sync_stream.h>

#include <list>

#include "server/grpc/received.h"

namespace lockstep {

// It stands in for a generated service, and makes the same handlers, but for requests that arrive
// as Received. The constructor of `Self` adds each method, and a refused request never reaches it.
template <typename Self>
class CheckedService : public grpc::Service {
 private:
  friend Self;

  explicit CheckedService(std::string full_name) : full_name_(std::move(full_name)) {}

  // Unary, by callback.
  template <typename Request, typename Response>
  void Add(const char* name, grpc::ServerUnaryReactor* (Self::*method)(grpc::CallbackServerContext*,
                                                                       const Request*, Response*)) {
    const auto handle = [this, method](grpc::CallbackServerContext* context,
                                       const Received<Request>* request, Response* response) {
      if (request->status.ok()) return (self()->*method)(context, &request->message, response);
      grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
      reactor->Finish(Refusal(request->status));
      return reactor;
    };
    MarkMethodCallback(
        Register(name, Kind::NORMAL_RPC, nullptr),
        new grpc::internal::CallbackUnaryHandler<Received<Request>, Response>(handle));
  }

  // With a stream of responses, by callback.
  template <typename Request, typename Response>
  void Add(const char* name,
           grpc::ServerWriteReactor<Response>* (Self::*method)(grpc::CallbackServerContext*,
                                                               const Request*)) {
    struct Refusing final : grpc::ServerWriteReactor<Response> {
      explicit Refusing(const grpc::Status& status) { this->Finish(status); }
      void OnDone() override { delete this; }
    };
    const auto handle = [this, method](grpc::CallbackServerContext* context,
                                       const Received<Request>* request) {
      return request->status.ok() ? (self()->*method)(context, &request->message)
                                  : new Refusing(Refusal(request->status));
    };
    MarkMethodCallback(
        Register(name, Kind::SERVER_STREAMING, nullptr),
        new grpc::internal::CallbackServerStreamingHandler<Received<Request>, Response>(handle));
  }

  // Unary, on a thread of its own.
  template <typename Request, typename Response>
  void Add(const char* name,
           grpc::Status (Self::*method)(grpc::ServerContext*, const Request*, Response*)) {
    const auto handle = [method](Self* service, grpc::ServerContext* context,
                                 const Received<Request>* request, Response* response) {
      return request->status.ok() ? (service->*method)(context, &request->message, response)
                                  : Refusal(request->status);
    };
    Register(
        name, Kind::NORMAL_RPC,
        new grpc::internal::RpcMethodHandler<Self, Received<Request>, Response>(handle, self()));
  }

  // With a stream of requests, on a thread of its own. The method looks at each one's status.
  template <typename Request, typename Response>
  void Add(const char* name,
           grpc::Status (Self::*method)(grpc::ServerContext*,
                                        grpc::ServerReader<Received<Request>>*, Response*)) {
    Register(name, Kind::CLIENT_STREAMING,
             new grpc::internal::ClientStreamingHandler<Self, Received<Request>, Response>(method,
                                                                                           self()));
  }

  using Kind = grpc::internal::RpcMethod::RpcType;

  Self* self() { return static_cast<Self*>(this); }

  // Returns the method's index.
  int Register(const char* name, Kind kind, grpc::internal::MethodHandler* handler) {
    const std::string& path = paths_.emplace_back("/" + full_name_ + "/" + name);
    AddMethod(new grpc::internal::RpcServiceMethod(path.c_str(), kind, handler));
    return static_cast<int>(paths_.size()) - 1;
  }

  static grpc::Status Refusal(const absl::Status& status) {
    return {grpc::INVALID_ARGUMENT, std::string(status.message())};
  }

  const std::string full_name_;
  std::list<std::string> paths_;  // gRPC points into them
};

}  // namespace lockstep
