// What secures the ports: a TLS identity, and the key that callers must show.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/api/options.h"

struct ssl_ctx_st;

namespace lockstep {

// Keeps only a digest of the key. Comparing digests takes the same time for every wrong guess.
class BearerKey {
 public:
  explicit BearerKey(std::string_view key);

  // `authorization` is the value of that header.
  bool Admits(std::string_view authorization) const;

 private:
  std::array<unsigned char, 32> digest_;
};

struct TlsIdentity {
  // PEM, for gRPC.
  std::string certificates;
  std::string private_key;
  std::shared_ptr<ssl_ctx_st> context;  // the same, for HTTP
};

struct Credentials {
  // Also checks that the certificate and the key belong together.
  static absl::StatusOr<Credentials> Read(const ServerOptions& options);

  std::optional<TlsIdentity> tls;
  std::optional<BearerKey> api_key;
  std::optional<BearerKey> admin_key;
};

// `name` is what people call the key.
absl::Status MissingKey(const char* name);
// Why Control is off, if it is.
absl::Status ControlPermission(const ServerOptions& options);

}  // namespace lockstep
