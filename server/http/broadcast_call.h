// What vLLM's and SGLang's routes for NCCL broadcasts share. A trainer reads the answer to such a
// call only after its own side of the collective, so a refusal that skipped ours would hang it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/v1/control.pb.h"
#include "server/http/call.h"

namespace lockstep::http {

// Reads `master_address` and `master_port`.
v1::TcpStoreAddress ReadStoreAddress(const Fields& fields);

// Reads `names`, `shapes` and torch's types under `types_key`. Nothing if they do not match.
std::optional<std::vector<ListedTensor>> ReadTensors(const Fields& fields, const char* types_key);

// Receives the tensors, and replies with `reply`. If `verdict` is an error, they are received all
// the same, and the update fails with its message.
void ReceiveBroadcast(Call& call, v1::Manifest manifest, const std::vector<ListedTensor>& tensors,
                      const absl::Status& verdict, Json reply);

// For a part whose sizes are unknown. Its broadcasts may be queued, and a later part in that group
// would take them for its own.
absl::Status RefuseAndLeave(Call& call, const std::string& group, const absl::Status& refusal);

// For a refusal that cannot wait for the collective: logs it, and returns it.
absl::Status RefuseAloud(const Call& call, absl::Status refusal);

}  // namespace lockstep::http
