#include "runtime/engine/validation.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/status.h"
#include "runtime/engine/sample_text.h"
#include "runtime/executor/model_info.h"
#include "runtime/executor/step.h"

namespace lockstep {
namespace {

// Conditions state what is right, so that a NaN fails them.
template <typename T>
absl::Status Require(bool right, const char* field, T value, const std::string& expected) {
  if (right) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(field, " is ", value, "; expected ", expected));
}

absl::Status ValidateTemperature(const char* field, float temperature) {
  return Require(temperature >= 0 && std::isfinite(temperature), field, temperature,
                 "a finite number from 0");
}

absl::Status ValidateTop(const char* field, int top, const RequestLimits& limits) {
  const int most = std::min(kMaxTopLogProbs, limits.vocab_size);
  return Require(top >= 0 && top <= most, field, top, absl::StrCat("0 to ", most));
}

absl::Status ValidateDistribution(const SamplingParams& s) {
  absl::Status status = ValidateTemperature("sampling.temperature", s.temperature);
  status.Update(Require(s.top_k >= 0, "sampling.top_k", s.top_k, "0 (off) or more"));
  status.Update(Require(s.top_p > 0 && s.top_p <= 1, "sampling.top_p", s.top_p,
                        "more than 0, up to 1 (off)"));
  status.Update(Require(s.min_p >= 0 && s.min_p <= 1, "sampling.min_p", s.min_p, "0 (off) to 1"));
  status.Update(Require(s.repetition_penalty >= 1e-3f && s.repetition_penalty <= 1e3f,
                        "sampling.repetition_penalty", s.repetition_penalty,
                        "0.001 to 1000; 1 is off"));
  status.Update(Require(std::abs(s.presence_penalty) <= 2, "sampling.presence_penalty",
                        s.presence_penalty, "-2 to 2"));
  status.Update(Require(std::abs(s.frequency_penalty) <= 2, "sampling.frequency_penalty",
                        s.frequency_penalty, "-2 to 2"));
  status.Update(Require(s.n >= 1 && s.n <= kMaxSamples, "sampling.n", s.n,
                        absl::StrCat("1 to ", kMaxSamples)));
  return status;
}

absl::Status ValidateBias(const SamplingParams& s, int vocab_size) {
  if (s.logit_bias.size() > kMaxBiasedTokens) {
    return Invalid("sampling.logit_bias has %d entries; the limit is %d", s.logit_bias.size(),
                   kMaxBiasedTokens);
  }
  for (const auto& [token, bias] : s.logit_bias) {
    if (token < 0 || token >= vocab_size) {
      return Invalid("sampling.logit_bias has the token %d; the vocabulary runs from 0 to %d",
                     token, vocab_size - 1);
    }
    if (!(std::abs(bias) <= 100)) {
      return Invalid("sampling.logit_bias is %g for the token %d; expected -100 to 100", bias,
                     token);
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateStops(const SamplingParams& s, const RequestLimits& limits) {
  if (!s.stop.empty() && !limits.has_tokenizer) {
    return Invalid("sampling.stop needs a tokenizer, and this model has none; use stop_token_ids");
  }
  if (s.stop.size() > kMaxStopStrings) {
    return Invalid("sampling.stop has %d entries; the limit is %d", s.stop.size(), kMaxStopStrings);
  }
  for (size_t i = 0; i < s.stop.size(); ++i) {
    if (s.stop[i].empty() || s.stop[i].size() > kMaxStopStringBytes) {
      return Invalid("sampling.stop[%d] has %d bytes; expected 1 to %d", i, s.stop[i].size(),
                     kMaxStopStringBytes);
    }
  }
  if (s.stop_token_ids.size() > kMaxStopTokens) {
    return Invalid("sampling.stop_token_ids has %d entries; the limit is %d",
                   s.stop_token_ids.size(), kMaxStopTokens);
  }
  return ValidateTokens("sampling.stop_token_ids", s.stop_token_ids, limits.vocab_size);
}

absl::Status ValidateOutput(const GenerateRequest& request, int64_t max_tokens, int vocab_size) {
  if (request.output.empty()) return absl::OkStatus();
  if (std::ssize(request.output) >= max_tokens) {
    return Invalid("output_token_ids has %d tokens; expected fewer than max_tokens, %d",
                   request.output.size(), max_tokens);
  }
  LS_RETURN_IF_ERROR(Require(request.sampling.n == 1, "sampling.n", request.sampling.n,
                             "1, since output_token_ids continues one sample"));
  return ValidateTokens("output_token_ids", request.output, vocab_size);
}

absl::Status ValidateSequence(std::span<const int32_t> token_ids, const RequestLimits& limits) {
  const int64_t length = std::ssize(token_ids);
  if (length < 1 || length > limits.max_model_len) {
    return Invalid("token_ids has %d tokens; expected 1 to max_model_len, %d", length,
                   limits.max_model_len);
  }
  return ValidateTokens("token_ids", token_ids, limits.vocab_size);
}

}  // namespace

RequestLimits LimitsOf(const ModelInfo& model) {
  return {model.spec.vocab_size, model.max_model_len, model.tokenizer != nullptr};
}

absl::Status ValidateTokens(const char* field, std::span<const int32_t> ids, int vocab_size) {
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0 || ids[i] >= vocab_size) {
      return Invalid("%s: token %d is %d; the vocabulary runs from 0 to %d", field, i, ids[i],
                     vocab_size - 1);
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateMinTokens(const GenerateRequest& request, int vocab_size) {
  const SamplingParams& sampling = request.sampling;
  const auto is_token = [&](int32_t id) { return id < vocab_size; };
  if (sampling.min_tokens == 0 ||
      std::ranges::count_if(request.banned_before_min_tokens, is_token) < vocab_size) {
    return absl::OkStatus();
  }
  return Invalid(
      "sampling.min_tokens is %d, but all %d tokens end a sample, so none could be sampled; leave "
      "some out of stop_token_ids",
      sampling.min_tokens, vocab_size);
}

absl::Status ValidateUnfinished(const GenerateRequest& request, const Tokenizer* tokenizer) {
  const SamplingParams& s = request.sampling;
  std::optional<SampleText> text;
  if (!request.output.empty() && !s.stop.empty()) text.emplace(*tokenizer, s);
  for (size_t i = 0; i < request.output.size(); ++i) {
    const int32_t token = request.output[i];
    Delta delta;
    if (text) text->Push(token, delta);
    if (std::ranges::binary_search(s.stop_token_ids, token) || !delta.stop_string.empty()) {
      return Invalid("output_token_ids: token %d, which is %d, ends the sample; nothing follows it",
                     i, token);
    }
  }
  return absl::OkStatus();
}

absl::Status Validate(const GenerateRequest& request, const RequestLimits& limits) {
  const SamplingParams& s = request.sampling;
  const int64_t length = std::ssize(request.prompt);
  const int64_t room = limits.max_model_len - length;
  if (length == 0) {
    return Invalid("%s is empty; give prompt or prompt_token_ids", request.prompt_field);
  }
  if (room < (s.max_tokens == 0 ? 0 : 1)) {
    return Invalid("%s has %d tokens, which leaves no room in max_model_len, %d",
                   request.prompt_field, length, limits.max_model_len);
  }
  LS_RETURN_IF_ERROR(ValidateTokens(request.prompt_field, request.prompt, limits.vocab_size));

  const int64_t most = s.max_tokens.value_or(room);
  LS_RETURN_IF_ERROR(Require(
      most >= 0 && most <= room, "sampling.max_tokens", most,
      absl::StrFormat("0 to %d (max_model_len, %d, less the prompt)", room, limits.max_model_len)));
  LS_RETURN_IF_ERROR(Require(s.min_tokens >= 0 && s.min_tokens <= most, "sampling.min_tokens",
                             s.min_tokens,
                             absl::StrCat("0 to ", most, ", the most that may be generated")));
  LS_RETURN_IF_ERROR(ValidateDistribution(s));
  LS_RETURN_IF_ERROR(ValidateOutput(request, most, limits.vocab_size));
  LS_RETURN_IF_ERROR(ValidateBias(s, limits.vocab_size));
  LS_RETURN_IF_ERROR(ValidateTop("top_logprobs", request.top_logprobs, limits));
  LS_RETURN_IF_ERROR(ValidateTop("prompt_logprobs", request.prompt_logprobs.value_or(0), limits));
  if (request.id.size() > kMaxRequestIdBytes) {
    return Invalid("request_id has %d bytes; the limit is %d", request.id.size(),
                   kMaxRequestIdBytes);
  }
  return ValidateStops(s, limits);
}

absl::Status Validate(const ScoreRequest& request, const RequestLimits& limits) {
  const int64_t length = std::ssize(request.token_ids);
  LS_RETURN_IF_ERROR(ValidateSequence(request.token_ids, limits));
  if (const int64_t logits = (length - 1) * limits.vocab_size;
      request.return_logits && logits > kMaxReturnedLogits) {
    return Invalid("return_logits asks for %d values; the limit is %d", logits, kMaxReturnedLogits);
  }
  LS_RETURN_IF_ERROR(ValidateTop("top_logprobs", request.top_logprobs, limits));
  return ValidateTemperature("temperature", request.temperature);
}

absl::Status Validate(const TraceRequest& request, const RequestLimits& limits) {
  LS_RETURN_IF_ERROR(ValidateSequence(request.token_ids, limits));
  const auto length = static_cast<int>(request.token_ids.size());
  const int first = request.first_position, least = std::max(length - kMaxTracedPositions, 0);
  LS_RETURN_IF_ERROR(
      Require(first >= least && first < length, "first_position", first,
              absl::StrFormat("%d to %d, since one call traces 1 to %d of the last positions",
                              least, length - 1, kMaxTracedPositions)));
  return Require(request.decode_tokens >= 0 && request.decode_tokens < length, "decode_tokens",
                 request.decode_tokens, absl::StrCat("0 to ", length - 1));
}

}  // namespace lockstep
