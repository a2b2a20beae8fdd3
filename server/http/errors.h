// Errors as OpenAI's clients, vLLM's and SGLang's read them.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/http/transport.h"

namespace lockstep::http {

Response ErrorResponse(int http_status, const std::string& message);
Response ErrorResponse(const absl::Status& status);

}  // namespace lockstep::http
