// Errors as OpenAI's clients, vLLM's and SGLang's read them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "server/http/transport.h"

namespace lockstep::http {

// The error with `field` as its `param`.
absl::Status AboutField(std::string_view field, absl::Status error);

// What a caller wrote for the fields that gRPC's errors begin with.
class FieldNames {
 public:
  // A name that ends with a dot, such as "sampling.", stands for a prefix.
  void Rename(const std::string& grpc_name, const std::string& own_name);
  // A field that has the same name on both sides, unless it has been renamed.
  void Add(const std::string& name) { names_.try_emplace(name, name); }
  std::string Of(const std::string& grpc_name) const;
  // If the message begins with one of these fields, it gets the caller's name, also as its `param`.
  absl::Status Restate(const absl::Status& error) const;

 private:
  std::optional<std::string> Find(const std::string& grpc_name) const;

  std::map<std::string, std::string> names_;
};

Response ErrorResponse(int http_status, const std::string& message);
Response ErrorResponse(const absl::Status& status);

}  // namespace lockstep::http
