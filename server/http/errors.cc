#include "server/http/errors.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/cord.h"

namespace lockstep::http {
namespace {

int HttpStatusOf(absl::StatusCode code) {
  using enum absl::StatusCode;
  switch (code) {
    case kInvalidArgument:
    case kFailedPrecondition:
    case kNotFound:  // of a checkpoint; 404 would say that there is no such route
    case kAlreadyExists:
    case kDataLoss:
      return 400;
    case kUnauthenticated:
      return 401;
    case kPermissionDenied:
      return 403;
    case kUnimplemented:
      return 404;
    case kAborted:
      return 409;
    case kResourceExhausted:
      return 429;
    case kCancelled:
    case kUnavailable:
      return 503;
    default:
      return 500;
  }
}

const char* ErrorTypeOf(int http_status) {
  switch (http_status) {
    case 401:
      return "AuthenticationError";
    case 403:
      return "PermissionDeniedError";
    case 404:
      return "NotFoundError";
    case 409:
      return "ConflictError";
    case 429:
      return "RateLimitError";
    case 500:
      return "InternalServerError";
    case 503:
      return "ServiceUnavailableError";
    default:
      return "BadRequestError";
  }
}

constexpr const char* kParam = "lockstep/param";  // the key of a status's payload

Response ResponseOf(int http_status, const std::string& message,
                    const nlohmann::ordered_json& param) {
  const nlohmann::ordered_json body = {{"error",
                                        {{"message", message},
                                         {"type", ErrorTypeOf(http_status)},
                                         {"param", param},
                                         {"code", http_status}}},
                                       {"success", false},
                                       {"message", message}};
  return {http_status,
          body.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace),
          "application/json"};
}

}  // namespace

absl::Status AboutField(std::string_view field, absl::Status error) {
  constexpr size_t kLongest = 200;  // An unknown field's name may be of any size.
  error.SetPayload(kParam, absl::Cord(std::string(field.substr(0, kLongest))));
  return error;
}

void FieldNames::Rename(const std::string& grpc_name, const std::string& own_name) {
  names_[grpc_name] = own_name;
}

std::string FieldNames::Of(const std::string& grpc_name) const {
  return Find(grpc_name).value_or(grpc_name);
}

absl::Status FieldNames::Restate(const absl::Status& error) const {
  if (error.GetPayload(kParam)) return error;
  const std::string message(error.message());
  const size_t end = std::min(message.find_first_of(" :["), message.size());
  const std::optional<std::string> own = Find(message.substr(0, end));
  return own ? AboutField(*own, {error.code(), *own + message.substr(end)}) : error;
}

std::optional<std::string> FieldNames::Find(const std::string& grpc_name) const {
  if (const auto whole = names_.find(grpc_name); whole != names_.end()) return whole->second;
  const size_t dot = grpc_name.find('.');
  if (dot == std::string::npos) return std::nullopt;
  const auto prefix = names_.find(grpc_name.substr(0, dot + 1));
  if (prefix == names_.end()) return std::nullopt;
  return prefix->second + grpc_name.substr(dot + 1);
}

Response ErrorResponse(int http_status, const std::string& message) {
  return ResponseOf(http_status, message, nullptr);
}

Response ErrorResponse(const absl::Status& status) {
  const auto field = status.GetPayload(kParam);
  return ResponseOf(HttpStatusOf(status.code()), std::string(status.message()),
                    field ? nlohmann::ordered_json(std::string(*field)) : nullptr);
}

}  // namespace lockstep::http
