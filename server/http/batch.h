// What the generating routes share: several prompts that run as one request, and its reply.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "server/http/call.h"
#include "server/http/reply_format.h"

namespace lockstep::http {

// It spares the tokens that the tokenizer adds to a text, such as a BOS.
struct Truncation {
  std::optional<int> tokens;  // to keep. Nothing: as many as the context allows
  bool keeps_end = true;
};

struct Batch {
  // Of one prompt's whole request, once the prompt is token ids.
  using Check = std::function<absl::Status(int index, const v1::GenerateRequest&)>;

  v1::GenerateRequest shared;                // with `n`, which is the same for all
  std::vector<v1::GenerateRequest> prompts;  // each with a text or ids, and any fields of its own
  bool stream = false;
  bool add_special_tokens = true;  // to a text
  std::optional<Truncation> truncation;
  std::vector<Check> checks;
};

// Checks the body and every prompt, and answers in that format. It uses up the batch. Unless one of
// the checks refuses that, a sample ends when the context is full, whatever its max_tokens. A batch
// that no idle daemon could hold as a whole is a bad request.
absl::Status RunBatch(Call& call, Batch& batch, std::unique_ptr<ReplyFormat> format);

std::string NewRequestId();

}  // namespace lockstep::http
