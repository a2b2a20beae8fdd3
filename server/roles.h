// The life of a daemon's process, from its start to its end.
#pragma once

#include "server/api/options.h"

namespace lockstep {

// Rank 0, which has the ports and the engine. It drains on a signal.
absl::Status Serve(const ServerOptions& options);

// Any other rank, which does as rank 0 commands. The first on each host passes a signal on to rank
// 0, and the others ignore it.
absl::Status Assist(const ServerOptions& options);

}  // namespace lockstep
