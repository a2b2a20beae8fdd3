#include "clients/cli/client.h"

#include <grpcpp/grpcpp.h>

#include <thread>

#include "base/status.h"
#include "loaders/key_file.h"
#include "lockstep/v1/inference.grpc.pb.h"

namespace lockstep::cli {

using Stub = v1::Inference::Stub;

struct Client::Connection {
  absl::Status Explain(const grpc::Status& status) const {
    const absl::Status plain(static_cast<absl::StatusCode>(status.error_code()),
                             status.error_message());
    return absl::IsUnavailable(plain) ? WithContext(plain, "no lockstepd is serving at " + address)
                                      : plain;
  }

  void Authorize(grpc::ClientContext& context) const {
    if (!key.empty()) context.AddMetadata("authorization", "Bearer " + key);
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) const {
    grpc::ClientContext context;
    Authorize(context);
    Response response;
    LS_RETURN_IF_ERROR(Explain((*stub.*method)(&context, request, &response)));
    return response;
  }

  std::string address;
  std::string key;
  std::unique_ptr<Stub> stub;
};

absl::StatusOr<Client> Client::Connect(const Endpoint& endpoint) {
  Connection connection{.address = endpoint.address};
  if (!endpoint.api_key_file.empty()) {
    LS_ASSIGN_OR_RETURN(connection.key, ReadKeyFile(endpoint.api_key_file));
  }
  grpc::SslCredentialsOptions roots;
  if (!endpoint.tls_ca_file.empty()) {
    LS_ASSIGN_OR_RETURN(roots.pem_root_certs, ReadPemFile(endpoint.tls_ca_file));
  }
  const bool tls = endpoint.tls || !endpoint.tls_ca_file.empty();
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  const auto channel = grpc::CreateCustomChannel(
      endpoint.address, tls ? grpc::SslCredentials(roots) : grpc::InsecureChannelCredentials(),
      arguments);
  connection.stub = v1::Inference::NewStub(channel);
  Client client;
  client.connection_ = std::make_shared<Connection>(std::move(connection));

  constexpr std::chrono::milliseconds kPause(100);
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(endpoint.wait_seconds);
  while (Clock::now() < deadline && absl::IsUnavailable(client.Info().status())) {
    // A channel reconnects only while somebody waits on it.
    channel->WaitForConnected(std::chrono::system_clock::now() + kPause);
    std::this_thread::sleep_for(kPause);
  }
  return client;
}

absl::StatusOr<v1::ServerInfo> Client::Info() const {
  return connection_->Call(&Stub::GetServerInfo, v1::GetServerInfoRequest());
}

absl::StatusOr<v1::GenerateResponse> Client::Generate(const v1::GenerateRequest& request) const {
  return connection_->Call(&Stub::Generate, request);
}

void Client::StartStream(v1::GenerateRequest request,
                         std::function<void(const v1::GenerateResponse&)> on_delta,
                         std::function<void(absl::Status)> on_done) const {
  struct Reader final : grpc::ClientReadReactor<v1::GenerateResponse> {
    void OnReadDone(bool ok) override {
      if (!ok) return;
      on_delta(delta);
      StartRead(&delta);
    }
    void OnDone(const grpc::Status& grpc_status) override {
      const auto done = std::move(on_done);
      absl::Status status = connection->Explain(grpc_status);
      delete this;  // First, since the client may be destroyed as soon as `done` has run.
      done(std::move(status));
    }

    const Connection* connection;
    grpc::ClientContext context;
    v1::GenerateRequest request;
    v1::GenerateResponse delta;
    std::function<void(const v1::GenerateResponse&)> on_delta;
    std::function<void(absl::Status)> on_done;
  };
  auto* reader = new Reader;
  reader->connection = connection_.get();
  reader->request = std::move(request);
  reader->on_delta = std::move(on_delta);
  reader->on_done = std::move(on_done);
  connection_->Authorize(reader->context);
  connection_->stub->async()->GenerateStream(&reader->context, &reader->request, reader);
  reader->StartRead(&reader->delta);
  reader->StartCall();
}

absl::StatusOr<v1::ScoreResponse> Client::Score(const v1::ScoreRequest& request) const {
  return connection_->Call(&Stub::Score, request);
}

absl::StatusOr<v1::TraceResponse> Client::Trace(const v1::TraceRequest& request) const {
  return connection_->Call(&Stub::Trace, request);
}

absl::StatusOr<v1::TokenizeResponse> Client::Tokenize(const std::string& text) const {
  v1::TokenizeRequest request;
  request.set_text(text);
  return connection_->Call(&Stub::Tokenize, request);
}

absl::StatusOr<v1::TokenizeResponse> Client::Tokenize(const v1::Chat& chat) const {
  v1::TokenizeRequest request;
  *request.mutable_chat() = chat;
  return connection_->Call(&Stub::Tokenize, request);
}

absl::StatusOr<std::string> Client::TokenText(int32_t id) const {
  v1::DetokenizeRequest request;
  request.add_token_ids(id);
  LS_ASSIGN_OR_RETURN(const v1::DetokenizeResponse response,
                      connection_->Call(&Stub::Detokenize, request));
  return response.text();
}

}  // namespace lockstep::cli
