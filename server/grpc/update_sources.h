#pragma once

#include <memory>

#include "kernels/backend.h"
#include "loaders/tensor_problems.h"
#include "loaders/tensor_source.h"
#include "server/grpc/update_stream.h"

namespace lockstep {

// The tensors of a manifest, wherever it says that their bytes are. Those of a broadcast are only
// listed, and cannot be read from here. Faults of single tensors go to `problems`. The stream and
// the backend must outlive the source.
absl::StatusOr<std::unique_ptr<TensorSource>> OpenManifest(const v1::Manifest& manifest,
                                                           UpdateStream& stream, Backend& backend,
                                                           TensorProblems& problems);

}  // namespace lockstep
