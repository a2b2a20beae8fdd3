// What the generating routes share: reading prompts and sampling fields, and running several
// prompts as one request.
#pragma once

#include <memory>
#include <vector>

#include "server/http/call.h"
#include "server/http/reply_format.h"

namespace lockstep::http {

struct Batch {
  v1::GenerateRequest shared;                // all but the prompt
  std::vector<v1::GenerateRequest> prompts;  // each with that alone
  bool stream = false;
};

// A text or a list of token ids, or a list of either. True if it was one alone.
bool ReadPrompts(const Fields& fields, const std::string& key, Batch& batch);
// The fields that SGLang and vLLM name alike, and mean alike.
void ReadSharedSampling(const Fields& fields, v1::SamplingParams& sampling);
// It tokenizes a text.
absl::StatusOr<int64_t> CountTokens(const Call& call, const v1::GenerateRequest& prompt);

// Checks the body, and answers in that format. A batch that no idle daemon could hold as a whole is
// a bad request.
absl::Status RunBatch(Call& call, const Batch& batch, std::unique_ptr<ReplyFormat> format);

std::string NewRequestId();

}  // namespace lockstep::http
