#pragma once

#include "runtime/executor/executor.h"
#include "server/grpc/update_stream.h"

namespace lockstep {

// Writes the tensors of a manifest, wherever it says that their bytes are: in the stream, in shared
// buffers, or in a broadcast.
absl::Status WriteManifest(Executor& executor, const v1::Manifest& manifest, UpdateStream& stream,
                           WriteRules rules);

}  // namespace lockstep
