#pragma once

#include <grpcpp/server_context.h>

#include "server/api/credentials.h"

namespace lockstep {

// OK if there is no key, or the call shows it.
inline absl::Status Authenticate(const grpc::ServerContextBase& call,
                                 const std::optional<BearerKey>& key, const char* name) {
  if (!key) return absl::OkStatus();
  const auto header = call.client_metadata().find("authorization");
  if (header != call.client_metadata().end() &&
      key->Admits({header->second.data(), header->second.size()})) {
    return absl::OkStatus();
  }
  return MissingKey(name);
}

}  // namespace lockstep
