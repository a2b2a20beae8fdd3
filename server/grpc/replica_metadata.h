// The call metadata by which a client of several replicas keeps from using a stale one.
// docs/replicas.md describes the protocol.
#pragma once

#include <grpcpp/server_context.h>

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "lockstep/v1/inference.pb.h"
#include "server/api/lifecycle.h"

namespace lockstep {

inline constexpr const char* kInstanceKey = "lockstep-instance-id";
inline constexpr const char* kUpdateClockKey = "lockstep-update-clock";
inline constexpr const char* kStateKey = "lockstep-state";

inline std::optional<std::string> MetadataOf(const grpc::ServerContextBase& call, const char* key) {
  const auto found = call.client_metadata().find(key);
  if (found == call.client_metadata().end()) return std::nullopt;
  return std::string(found->second.data(), found->second.size());
}

// The engine, unless the call is meant for another run of the daemon.
inline absl::StatusOr<Engine*> EngineFor(const grpc::ServerContextBase& call,
                                         const Lifecycle& lifecycle) {
  LS_ASSIGN_OR_RETURN(Engine * engine, lifecycle.engine());
  const std::optional<std::string> meant = MetadataOf(call, kInstanceKey);
  if (!meant || *meant == lifecycle.info().instance_id()) return engine;
  return absl::UnavailableError(absl::StrCat("the call is for the instance ", Quoted(*meant),
                                             ", and this is ", lifecycle.info().instance_id(),
                                             "; the daemon may have restarted"));
}

inline absl::StatusOr<std::optional<int64_t>> UpdateClockOf(const grpc::ServerContextBase& call) {
  constexpr int64_t kLimit = INT64_MAX - (int64_t{1} << 40);  // leaves room to count on
  const std::optional<std::string> text = MetadataOf(call, kUpdateClockKey);
  if (!text) return std::nullopt;
  int64_t clock = 0;
  if (absl::SimpleAtoi(*text, &clock) && clock > 0 && clock <= kLimit) return clock;
  return Invalid("%s is %s; expected an integer from 1 to %d", kUpdateClockKey, Quoted(*text),
                 kLimit);
}

}  // namespace lockstep
