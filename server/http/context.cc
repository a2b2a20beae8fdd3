#include "server/http/context.h"

#include <algorithm>

#include "base/status.h"
#include "server/api/translate.h"
#include "server/http/errors.h"

namespace lockstep::http {
namespace {

int Context(const Call& call) { return call.info().max_model_len(); }

std::string ContextSentence(const Call& call) {
  return absl::StrFormat("This model's maximum context length is %d tokens.", Context(call));
}

// `param` is vLLM's.
absl::Status LongPrompt(const Call& call, const std::string& problem) {
  return AboutField("input_tokens", Invalid("%s Shorten %s, or raise the server's max_model_len.",
                                            problem, call.names().Of("prompt_token_ids")));
}

absl::Status LongOutput(const Call& call, const std::string& problem, int room) {
  const std::string limit = call.names().Of("sampling.max_tokens");
  return AboutField(limit, Invalid("%s Lower %s to %d, or shorten %s.", problem, limit, room,
                                   call.names().Of("prompt_token_ids")));
}

// A request for no tokens only scores its prompt, which may then fill the context.
int LongestPrompt(const Call& call, const v1::SamplingParams& sampling) {
  return Context(call) - (sampling.has_max_tokens() && sampling.max_tokens() == 0 ? 0 : 1);
}

absl::Status CheckPromptLength(const Call& call, const v1::GenerateRequest& request) {
  const int length = request.prompt_token_ids_size();
  if (length <= LongestPrompt(call, request.sampling())) return absl::OkStatus();
  return LongPrompt(
      call, absl::StrFormat("%s However, your prompt contains %d input tokens, and %s longer than "
                            "the maximum model length of %d.",
                            ContextSentence(call), length,
                            length > Context(call) ? "is" : "with one output token it is",
                            Context(call)));
}

// At most `bytes` of it, in whole characters.
std::string_view CutText(std::string_view text, size_t bytes, bool keeps_end) {
  if (text.size() <= bytes) return text;
  size_t cut = keeps_end ? text.size() - bytes : bytes;
  while (cut < text.size() && (text[cut] & 0xc0) == 0x80) keeps_end ? ++cut : --cut;
  return keeps_end ? text.substr(cut) : text.substr(0, cut);
}

// How many tokens the tokenizer has put before a text, such as a BOS, and after it.
struct Added {
  int before = 0, after = 0;
};

absl::StatusOr<Added> Tokenize(const Call& call, const Batch& batch, v1::GenerateRequest& request) {
  const std::string field = call.names().Of("prompt_token_ids");
  const Tokenizer* tokenizer = call.engine().model().tokenizer.get();
  if (tokenizer == nullptr) {
    return AboutField(
        field, Invalid("%s needs a tokenizer, and this model has none; send token ids", field));
  }
  std::string_view text = request.prompt();
  const size_t longest = MaxPromptBytes(call.engine().model());
  if (batch.truncation) text = CutText(text, longest, batch.truncation->keeps_end);
  if (text.size() > longest) {
    return LongPrompt(call, absl::StrFormat("%s However, your prompt contains %d bytes, and the "
                                            "limit for a text is %d.",
                                            ContextSentence(call), text.size(), longest));
  }
  const auto ids = tokenizer->Encode(text, batch.add_special_tokens);
  LS_RETURN_IF_ERROR(WithContext(ids.status(), field));
  request.mutable_prompt_token_ids()->Add(ids->begin(), ids->end());
  request.clear_prompt();
  LS_ASSIGN_OR_RETURN(const auto added, tokenizer->Encode("", batch.add_special_tokens));
  const auto after = std::ranges::mismatch(added, *ids).in1;
  return Added{static_cast<int>(after - added.begin()), static_cast<int>(added.end() - after)};
}

void Truncate(const Call& call, const Truncation& truncation, Added added,
              v1::GenerateRequest& request) {
  const int most = truncation.tokens.value_or(LongestPrompt(call, request.sampling()));
  auto& ids = *request.mutable_prompt_token_ids();
  const int excess = ids.size() - most;
  if (excess <= 0) return;
  if (added.before + added.after > most) added = {};
  const auto first =
      truncation.keeps_end ? ids.begin() + added.before : ids.end() - added.after - excess;
  ids.erase(first, first + excess);
}

}  // namespace

absl::Status FitToContext(const Call& call, const Batch& batch, int index,
                          v1::GenerateRequest& request) {
  Added added;
  if (!request.prompt().empty()) {
    LS_ASSIGN_OR_RETURN(added, Tokenize(call, batch, request));
  }
  if (batch.truncation) Truncate(call, *batch.truncation, added, request);
  for (const Batch::Check& check : batch.checks) LS_RETURN_IF_ERROR(check(index, request));
  LS_RETURN_IF_ERROR(CheckPromptLength(call, request));

  v1::SamplingParams& sampling = *request.mutable_sampling();
  const int room = Context(call) - request.prompt_token_ids_size();
  if (sampling.max_tokens() > room && sampling.min_tokens() <= sampling.max_tokens()) {
    sampling.set_max_tokens(room);
    sampling.set_min_tokens(std::min(sampling.min_tokens(), room));
  }
  return absl::OkStatus();
}

absl::Status CheckRoomAsOpenAi(const Call& call, const v1::GenerateRequest& request) {
  LS_RETURN_IF_ERROR(CheckPromptLength(call, request));
  const int length = request.prompt_token_ids_size();
  const int64_t most = request.sampling().max_tokens();
  if (length + most <= Context(call)) return absl::OkStatus();
  return LongOutput(call,
                    absl::StrFormat("%s However, you requested %d output tokens and your prompt "
                                    "contains %d input tokens, for a total of %d tokens.",
                                    ContextSentence(call), most, length, length + most),
                    Context(call) - length);
}

absl::Status CheckRoomAsSglang(const Call& call, const v1::GenerateRequest& request,
                               bool limit_given) {
  const int length = request.prompt_token_ids_size();
  if (const int longest = LongestPrompt(call, request.sampling()); length > longest) {
    return LongPrompt(call, absl::StrFormat("Input length (%d tokens) exceeds the maximum allowed "
                                            "length (%d tokens). %s",
                                            length, longest, ContextSentence(call)));
  }
  const int64_t most = request.sampling().max_tokens();
  if (!limit_given || length + most <= Context(call)) return absl::OkStatus();
  return LongOutput(
      call,
      absl::StrFormat("Requested token count exceeds the model's maximum context length. %s You "
                      "requested a total of %d tokens: %d tokens from the input messages and %d "
                      "tokens for the completion.",
                      ContextSentence(call), length + most, length, most),
      Context(call) - length);
}

absl::Status CheckPosition(const std::string& field, int position,
                           const v1::GenerateRequest& request) {
  const int length = request.prompt_token_ids_size();
  if (position <= length) return absl::OkStatus();
  return AboutField(field,
                    Invalid("%s is %d, and a prompt has only %d tokens", field, position, length));
}

}  // namespace lockstep::http
