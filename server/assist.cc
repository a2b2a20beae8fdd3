#include <thread>

#include "base/log.h"
#include "runtime/executor/follower.h"
#include "server/loading.h"
#include "server/roles.h"
#include "server/signals.h"

namespace lockstep {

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
  LS_RETURN_IF_ERROR(Follow(*loaded.worker));
  cluster.Part();
  LogInfo("stopped");
  return absl::OkStatus();
}

}  // namespace lockstep
