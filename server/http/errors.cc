#include "server/http/errors.h"

#include <nlohmann/json.hpp>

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

}  // namespace

Response ErrorResponse(int http_status, const std::string& message) {
  const nlohmann::ordered_json body = {{"error",
                                        {{"message", message},
                                         {"type", ErrorTypeOf(http_status)},
                                         {"param", nullptr},
                                         {"code", http_status}}},
                                       {"success", false},
                                       {"message", message}};
  return {http_status,
          body.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace),
          "application/json"};
}

Response ErrorResponse(const absl::Status& status) {
  return ErrorResponse(HttpStatusOf(status.code()), std::string(status.message()));
}

}  // namespace lockstep::http
