#include <sys/resource.h>

#include <chrono>

#include "base/log.h"
#include "runtime/control/controller.h"
#include "runtime/executor/follower.h"
#include "server/api/address.h"
#include "server/api/translate.h"
#include "server/cluster/cluster.h"
#include "server/grpc/grpc_server.h"
#include "server/heap_trimmer.h"
#include "server/http/front.h"
#include "server/loading.h"
#include "server/signals.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

// The usual soft limit, 1,024, is fewer connections than a rollout opens.
void AllowAllDescriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

struct Ports {
  std::unique_ptr<GrpcServer> grpc;
  std::unique_ptr<http::Front> http;  // may be null
};

absl::StatusOr<Ports> Listen(const ServerOptions& options, Lifecycle& lifecycle) {
  LS_ASSIGN_OR_RETURN(const Credentials credentials, Credentials::Read(options));
  AllowAllDescriptors();
  Ports ports;
  LS_ASSIGN_OR_RETURN(ports.grpc, GrpcServer::Start(options, credentials, lifecycle));
  std::string http;
  if (options.http_port) {
    LS_ASSIGN_OR_RETURN(ports.http, http::Front::Start(options, credentials, lifecycle,
                                                       ports.grpc->InProcessChannel(),
                                                       ports.grpc->waiting_output()));
    http = ", HTTP on " + JoinAddress(options.host, ports.http->port());
  }
  LogInfo("listening: gRPC on %s%s; TLS %s, API key %s",
          JoinAddress(options.host, ports.grpc->port()), http, credentials.tls ? "on" : "off",
          credentials.api_key ? "on" : "off");
  for (const std::string& name : options.unknown_variables) {
    LogWarning("the variable %s is not one of ours, and does nothing (see --help)", Quoted(name));
  }
  LogInfo("output may wait for clients: %d MiB of each call, and %d MiB in all",
          options.max_output_mb, options.max_total_output_mb);
  return ports;
}

// A rank other than 0. The first on each host passes a signal on to rank 0, and the others ignore
// it.
absl::Status Assist(const ServerOptions& options) {
  const bool first_here = options.ranks.local_rank == 0;
  SetLogSource(absl::StrCat("rank ", options.ranks.rank(), ": "), /*quiet=*/!first_here);
  if (first_here) ExitOnSignal();
  Cluster cluster(options, [] {});
  LS_ASSIGN_OR_RETURN(Source source, OpenSource(options));
  LS_ASSIGN_OR_RETURN(const Loaded loaded, Load(options, std::move(source), cluster));

  std::jthread signals;
  if (first_here) {
    WakeOnSignal();
    signals = std::jthread([&](const std::stop_token& stop) {
      const std::stop_callback wake(stop, WakeMain);
      AwaitWakeUp();
      if (!stop.stop_requested()) cluster.Drain();
    });
  }
  LogInfo("ready");
  LS_RETURN_IF_ERROR(Follow(*loaded.model));
  cluster.Part();
  LogInfo("stopped");
  return absl::OkStatus();
}

absl::Status Serve(const ServerOptions& options) {
  const Clock::time_point start = Clock::now();
  ExitOnSignal();
  // The ports use these, and so are declared after them.
  Cluster cluster(options, WakeMain);
  Lifecycle lifecycle;
  v1::ServerInfo info;
  absl::Status fault;
  std::atomic<bool> over = false;
  std::optional<Engine> engine;
  std::optional<Controller> controller;
  const auto end = [&] {
    over = true;
    WakeMain();
  };

  LS_ASSIGN_OR_RETURN(Source source, OpenSource(options));
  LS_ASSIGN_OR_RETURN(Ports ports, Listen(options, lifecycle));
  LS_ASSIGN_OR_RETURN(Loaded loaded, Load(options, std::move(source), cluster));
  info = Describe(options, *loaded.model, loaded.arithmetic);
  engine.emplace(std::move(loaded.model), options.engine, [&](const absl::Status& status) {
    fault = status;
    end();
  });
  controller.emplace(*engine, Controller::Options{std::chrono::seconds(options.update_idle_seconds),
                                                  [&] { lifecycle.Announce(); }});
  cluster.SetOnFault(std::bind_front(&Engine::Fail, &*engine));

  const HeapTrimmer trimmer;
  WakeOnSignal();
  lifecycle.Serve(*engine, *controller, info);
  LogInfo("serving on %s after %.1f s", JoinAddress(options.host, ports.grpc->port()),
          std::chrono::duration<double>(Clock::now() - start).count());
  AwaitWakeUp();

  engine->Drain(end);
  lifecycle.Enter(Lifecycle::Phase::kDraining);
  LogInfo("draining for up to %d s; a second signal ends that", options.drain_seconds);
  const auto deadline =
      std::chrono::system_clock::now() + std::chrono::seconds(options.drain_seconds);
  while (!over && SignalsSoFar() < 2 && AwaitWakeUp(deadline)) continue;
  cluster.Leave();
  engine->Stop();
  ports.http = nullptr;
  ports.grpc = nullptr;  // It cancels any update, and waits for it.
  cluster.SetOnFault(nullptr);
  LS_RETURN_IF_ERROR(fault);
  LS_RETURN_IF_ERROR(cluster.fault());
  cluster.Part();
  engine->model().group->Tell(Order::kStop);
  LogInfo("stopped");
  return absl::OkStatus();
}

absl::Status Run(const ServerOptions& options) {
  if (options.dry_run) return DryRun(options);
  return options.ranks.rank() == 0 ? Serve(options) : Assist(options);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const auto options = lockstep::ParseOptions(argc, argv);
  if (options.ok() && !options->has_value()) return 0;
  const absl::Status status = options.ok() ? lockstep::Run(**options) : options.status();
  if (status.ok()) return 0;
  lockstep::LogError("%s", status.message());
  return options.ok() ? 1 : 2;
}
