#include "server/http/front.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "server/api/address.h"
#include "server/http/errors.h"
#include "server/http/metrics.h"
#include "server/http/routes.h"

namespace lockstep::http {
namespace {

Response Health(const Lifecycle& lifecycle) {
  const absl::Status health = lifecycle.Health();
  if (health.ok()) return {200, "SERVING\n"};
  return {503, absl::StrCat("NOT_SERVING: ", health.message(), "\n")};
}

// There are none while the model loads.
Response Metrics(const Lifecycle& lifecycle) {
  Response response{.content_type = "text/plain; version=0.0.4; charset=utf-8"};
  if (const absl::StatusOr<Engine*> engine = lifecycle.engine(); engine.ok()) {
    const v1::ServerInfo& info = lifecycle.info();
    response.body = FormatMetrics((*engine)->stats(), lifecycle.controller().state(), info.model(),
                                  info.num_experts());
  }
  return response;
}

const Route* Find(const std::string& path) {
  for (const std::span<const Route> routes : {SglangRoutes(), VllmRoutes()}) {
    const auto found = std::ranges::find(routes, path, &Route::path);
    if (found != routes.end()) return &*found;
  }
  return nullptr;
}

// The services check again. This comes before a body is parsed, and covers the routes that call
// none.
absl::Status Admit(const Request& request, Route::Access access, const Credentials& credentials,
                   const Api& api) {
  if (request.from_a_web_page) {
    return absl::PermissionDeniedError("requests that a web page sends are refused");
  }
  const bool control = access == Route::Access::kControl;
  const bool admin = control && credentials.admin_key;
  if (const auto& key = admin ? credentials.admin_key : credentials.api_key;
      key && !key->Admits(request.authorization)) {
    return MissingKey(admin ? "admin key" : "API key");
  }
  if (control) LS_RETURN_IF_ERROR(api.control);
  return api.lifecycle.engine().status();
}

}  // namespace

// Under TLS the client has checked the name against the certificate.
Front::Front(const ServerOptions& options, Credentials credentials)
    : credentials_(std::move(credentials)),
      checks_host_(!credentials_.tls && IsLoopback(options.host)) {}

absl::StatusOr<std::unique_ptr<Front>> Front::Start(const ServerOptions& options,
                                                    const Credentials& credentials,
                                                    const Lifecycle& lifecycle,
                                                    std::shared_ptr<grpc::Channel> channel,
                                                    WaitingOutput& waiting) {
  std::unique_ptr<Front> front(new Front(options, credentials));
  front->api_ = std::make_unique<Api>(lifecycle, options, std::move(channel), waiting);
  LS_ASSIGN_OR_RETURN(front->server_,
                      Server::Start(options.host, options.http_port.value_or(0), credentials.tls,
                                    std::bind_front(&Front::Handle, front.get())));
  return front;
}

Front::~Front() {
  if (server_ != nullptr) server_->Stop();
}

void Front::Handle(std::unique_ptr<Exchange> exchange) {
  const Request& request = exchange->request;
  const auto refuse = [&](const absl::Status& status) { exchange->Reply(ErrorResponse(status)); };
  if (checks_host_) {
    if (const absl::Status host = CheckHost(request.host, api_->options.host); !host.ok()) {
      return refuse(host);
    }
  }
  const bool health = request.path == "/health" || request.path == "/health_generate" ||
                      request.path == "/liveness";
  const bool open = health || request.path == "/metrics";
  const Route* route = Find(request.path);
  if (!open && route == nullptr) {
    return exchange->Reply(ErrorResponse(404, "there is no route " + Quoted(request.path)));
  }

  const std::vector<std::string> methods =
      absl::StrSplit(std::string(open ? "GET" : route->methods), ' ');
  if (std::ranges::count(methods, request.method) == 0) {
    Response refusal = ErrorResponse(405, "this route takes " + absl::StrJoin(methods, " or "));
    refusal.allow = absl::StrJoin(methods, ", ");
    return exchange->Reply(std::move(refusal));
  }
  absl::Status status =
      open ? absl::OkStatus() : Admit(request, route->access, credentials_, *api_);
  if (status.ok()) CountTransferPart(*api_, request);
  status.Update(CheckQuery(request.query, open ? "" : route->query_keys));
  if (!status.ok()) return refuse(status);
  if (open) {  // These count as waiting output too, but a probe is never refused.
    Response response = (health ? Health : Metrics)(api_->lifecycle);
    response.share = std::make_shared<WaitingOutput::Share>(api_->waiting);
    response.share->Resize(std::ssize(response.body));
    return exchange->Reply(std::move(response));
  }
  std::make_shared<Call>(*api_, std::move(exchange))->Start(*route);
}

}  // namespace lockstep::http
