// Fitting a request into the model's context. Clients tell these refusals from others by vLLM's and
// SGLang's words, and read the numbers out of them.
#pragma once

#include "server/http/batch.h"

namespace lockstep::http {

// Tokenizes and truncates the prompt, runs the batch's checks, and lowers max_tokens to the room
// that the prompt leaves.
absl::Status FitToContext(const Call& call, const Batch& batch, int index,
                          v1::GenerateRequest& request);

// The checks of routes that refuse a request for more tokens than there is room for.
absl::Status CheckRoomAsOpenAi(const Call& call, const v1::GenerateRequest& request);
// `limit_given` is false where max_tokens is only the route's default.
absl::Status CheckRoomAsSglang(const Call& call, const v1::GenerateRequest& request,
                               bool limit_given);

// A position, such as the first to be scored, may be at the prompt's end and no further.
absl::Status CheckPosition(const std::string& field, int position,
                           const v1::GenerateRequest& request);

}  // namespace lockstep::http
