// A client of the Inference service.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/inference.pb.h"

namespace lockstep::cli {

struct Endpoint {
  std::string address = "127.0.0.1:50051";
  bool tls = false;          // with the system's roots
  std::string tls_ca_file;   // or with these
  std::string api_key_file;  // empty if there is none
  double wait_seconds = 0;   // for a daemon that is still starting
};

// Thread-safe.
class Client {
 public:
  static absl::StatusOr<Client> Connect(const Endpoint& endpoint);

  absl::StatusOr<v1::ServerInfo> Info() const;
  absl::StatusOr<v1::GenerateResponse> Generate(const v1::GenerateRequest& request) const;
  // Returns at once. The callbacks run on gRPC's threads, one at a time, and `on_done` last.
  void StartStream(v1::GenerateRequest request,
                   std::function<void(const v1::GenerateResponse&)> on_delta,
                   std::function<void(absl::Status)> on_done) const;
  absl::StatusOr<v1::ScoreResponse> Score(const v1::ScoreRequest& request) const;
  absl::StatusOr<v1::TraceResponse> Trace(const v1::TraceRequest& request) const;
  absl::StatusOr<v1::TokenizeResponse> Tokenize(const std::string& text) const;
  absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::Chat& chat) const;
  absl::StatusOr<std::string> TokenText(int32_t id) const;

 private:
  struct Connection;
  std::shared_ptr<const Connection> connection_;
};

}  // namespace lockstep::cli
