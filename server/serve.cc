#include <chrono>

#include "base/log.h"
#include "runtime/control/controller.h"
#include "server/api/address.h"
#include "server/api/translate.h"
#include "server/heap_trimmer.h"
#include "server/loading.h"
#include "server/ports.h"
#include "server/roles.h"
#include "server/signals.h"

namespace lockstep {

absl::Status Serve(const ServerOptions& options) {
  using Clock = std::chrono::steady_clock;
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
  info = Describe(options, loaded.worker->model(), loaded.arithmetic);
  engine.emplace(std::move(loaded.worker), options.engine, [&](const absl::Status& status) {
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
  engine->executor().Dismiss();
  LogInfo("stopped");
  return absl::OkStatus();
}

}  // namespace lockstep
