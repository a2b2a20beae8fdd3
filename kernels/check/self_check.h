// The start-up self-check: every op on small inputs, against the reference.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace lockstep {

struct SelfCheckResult {
  // The one whose reference gives the backend's bits. kUnknown means that its bf16 GEMMs are
  // accurate and batch-invariant, and match no model.
  Arithmetic arithmetic = Arithmetic::kUnknown;
  // For kUnknown: a line for each tensor-core model, with the first case that rules it out.
  std::vector<std::string> ruled_out;
  // If the CPU's bf16 dot instruction gave other bits, and so stays unused: the first such case.
  std::string dot_refusal;
};

// A case fails if its result depends on the batch or the tile, lies outside the fp64 error bound,
// or differs from the reference where no tensor core takes part. The other cases still run, unless
// the device has faulted or has no memory for them. A backend that was built for an arithmetic
// gives it as `required`, and then no case may differ from that reference.
//
// A backend that passes may then use a bf16 dot instruction where that is faster, provided that the
// instruction gives the reference's bits too.
//
// The error has several lines. The first names the device, our version and the ops that failed,
// and the last says what the user should do. Between them is a line for each case that failed or
// that ruled out a tensor-core model, which starts with the case's name.
absl::StatusOr<SelfCheckResult> RunSelfCheck(Backend& backend,
                                             std::optional<Arithmetic> required = std::nullopt);

// RunSelfCheck's arithmetic alone.
absl::StatusOr<Arithmetic> SelfCheck(Backend& backend,
                                     std::optional<Arithmetic> required = std::nullopt);

}  // namespace lockstep
