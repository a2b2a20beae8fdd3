#include "server/grpc/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/service_type.h>

#include "server/api/address.h"
#include "server/grpc/control_service.h"
#include "server/grpc/health.h"
#include "server/grpc/inference_service.h"

namespace lockstep {
namespace {

// A million tokens, as ids or as text, fit several times over.
constexpr int kMaxRequestBytes = 16 << 20;
constexpr std::chrono::seconds kShutdownGrace(5);
// A host that dies sends no reset. Pings find it, so that its requests do not run on.
constexpr int kKeepaliveMilliseconds = 60'000;
// Clients may ping this often during a long unary call. gRPC's default drops them below 5 minutes.
constexpr int kClientPingMilliseconds = 1000;

std::shared_ptr<grpc::ServerCredentials> Transport(const std::optional<TlsIdentity>& tls) {
  if (!tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({tls->private_key, tls->certificates});
  return grpc::SslServerCredentials(options);
}

}  // namespace

GrpcServer::GrpcServer(const ServerOptions& options, Lifecycle& lifecycle)
    : lifecycle_(lifecycle), waiting_output_(int64_t{options.max_total_output_mb} << 20) {}

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const ServerOptions& options,
                                                              const Credentials& credentials,
                                                              Lifecycle& lifecycle) {
  if (absl::Status free = CheckCanListen(options.host, options.port, "--host", "--port");
      !free.ok()) {
    return free;
  }
  std::unique_ptr<GrpcServer> server(new GrpcServer(options, lifecycle));
  server->services_.push_back(MakeHealthService(lifecycle));
  server->services_.push_back(
      MakeInferenceService(lifecycle, options, credentials.api_key, server->waiting_output_));
  server->services_.push_back(MakeControlService(lifecycle, options, credentials));

  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  // By default a second daemon would share the port, and take half of the first one's clients.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kClientPingMilliseconds);
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  // gRPC inflates a message whole before it applies that limit, and 16 MB can hold 16 GB.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  const std::string address = JoinAddress(options.host, options.port);
  builder.AddListeningPort(address, Transport(credentials.tls), &server->port_);
  for (const auto& service : server->services_) builder.RegisterService(service.get());
  server->server_ = builder.BuildAndStart();
  if (server->server_ == nullptr) return absl::UnavailableError("cannot listen on " + address);
  return server;
}

std::shared_ptr<grpc::Channel> GrpcServer::InProcessChannel() const {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  return server_->InProcessChannel(arguments);
}

GrpcServer::~GrpcServer() {
  if (server_ == nullptr) return;
  lifecycle_.Enter(Lifecycle::Phase::kStopped);
  server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
}

}  // namespace lockstep
