#pragma once

#include <span>

#include "runtime/engine/request.h"

namespace lockstep {

class Tokenizer;
struct ModelInfo;

inline constexpr int kMaxSamples = 4096;
inline constexpr int kMaxRequestIdBytes = 1024;
inline constexpr int kMaxStopStrings = 256;
inline constexpr int kMaxStopStringBytes = 1024;
inline constexpr int kMaxStopTokens = 4096;
inline constexpr int kMaxBiasedTokens = 1024;
inline constexpr int64_t kMaxReturnedLogits = int64_t{1} << 26;
inline constexpr int kMaxTracedPositions = 4096;

struct RequestLimits {
  int vocab_size = 0;
  int max_model_len = 0;
  bool has_tokenizer = false;
};

RequestLimits LimitsOf(const ModelInfo& model);

// Each gives INVALID_ARGUMENT that starts with the field's name.
absl::Status Validate(const GenerateRequest& request, const RequestLimits& limits);
absl::Status Validate(const ScoreRequest& request, const RequestLimits& limits);
absl::Status Validate(const TraceRequest& request, const RequestLimits& limits);
// For a request whose banned_before_min_tokens has been filled.
absl::Status ValidateMinTokens(const GenerateRequest& request, int vocab_size);
// Refuses a request's output if it would have ended the sample. Its stop_token_ids must be sorted
// and include the end-of-sequence tokens. `tokenizer` may be null.
absl::Status ValidateUnfinished(const GenerateRequest& request, const Tokenizer* tokenizer);
absl::Status ValidateTokens(const char* field, std::span<const int32_t> ids, int vocab_size);

}  // namespace lockstep
