#include "server/http/shared_fields.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "base/status.h"

namespace lockstep::http {
namespace {

constexpr size_t kMaxPrompts = 4096;

bool AddPrompt(const Fields& fields, const std::string& key, const Input& value, Batch& batch) {
  v1::GenerateRequest prompt;
  if (value.is_string()) {
    prompt.set_prompt(value.string());
  } else if (const auto ids = As<std::vector<int32_t>>(value)) {
    prompt.mutable_prompt_token_ids()->Add(ids->begin(), ids->end());
  } else {
    return false;
  }
  if (prompt.prompt().empty() && prompt.prompt_token_ids().empty()) {
    fields.Refuse(key, "a prompt is empty");
  }
  batch.prompts.push_back(std::move(prompt));
  return true;
}

void ReadTopK(const Fields& fields, v1::SamplingParams& sampling) {
  constexpr int64_t kAll = 1 << 30;  // SGLang's default
  const auto top_k = fields.Get<int64_t>("top_k", 0);
  if (top_k < -1) fields.Refuse("top_k", "expected -1 or 0 (off), or more");
  sampling.set_top_k(top_k < 0 || top_k >= kAll ? 0 : static_cast<int32_t>(top_k));
}

void ReadLogitBias(const Fields& fields, v1::SamplingParams& sampling) {
  const auto refuse = [&](const std::string& problem) { fields.Refuse("logit_bias", problem); };
  const Input given = fields.Get("logit_bias", Input());
  if (!given.is_null() && !given.is_object()) {
    return refuse("expected an object that maps token ids to numbers");
  }
  auto& biases = *sampling.mutable_logit_bias();
  for (auto item = given.begin(); item != given.end(); ++item) {
    const std::string key = (*item).string();
    const std::optional<float> value = As<float>(*++item);
    int32_t token = 0;
    if (!absl::SimpleAtoi(key, &token)) return refuse("the key " + Quoted(key) + " is no token id");
    if (!value) return refuse(absl::StrCat("expected a number for the token ", token));
    const float bias = std::max(*value, -kMaxLogitBias);
    if (biases.insert({token, bias}).first->second != bias) {
      return refuse(absl::StrCat("the token ", token, " has two values; keep one"));
    }
    if (biases.size() > kMaxBiasedTokens) {
      return refuse(absl::StrCat("the limit is ", kMaxBiasedTokens, " tokens"));
    }
  }
}

}  // namespace

bool ReadPrompts(Call& call, const std::string& key, Batch& batch) {
  const Fields& fields = call.body();
  call.names().Rename("prompt_token_ids", key);
  const auto value = fields.Require<Input>(key);
  if (AddPrompt(fields, key, value, batch)) return true;
  if (value.is_array() && value.size() > kMaxPrompts && !(*value.begin()).is_number()) {
    fields.Refuse(key, absl::StrCat("the limit is ", kMaxPrompts, " prompts"));
  } else if (!value.is_array() || !std::all_of(value.begin(), value.end(), [&](const Input& each) {
               return AddPrompt(fields, key, each, batch);
             })) {
    fields.Refuse(key, "expected a text or a list of token ids, or a list of those");
  }
  return false;
}

void ReadSharedSampling(const Fields& fields, v1::SamplingParams& sampling) {
  sampling.set_temperature(fields.Get("temperature", 1.0f));
  ReadTopK(fields, sampling);
  sampling.set_top_p(fields.Get("top_p", 1.0f));
  sampling.set_min_p(fields.Get("min_p", 0.0f));
  sampling.set_repetition_penalty(fields.Get("repetition_penalty", 1.0f));
  sampling.set_presence_penalty(fields.Get("presence_penalty", 0.0f));
  sampling.set_frequency_penalty(fields.Get("frequency_penalty", 0.0f));
  ReadLogitBias(fields, sampling);
  sampling.set_n(fields.Get("n", 1));
  sampling.set_trim_after_stop(true);
  sampling.set_ignore_eos(fields.Get("ignore_eos", false));
  sampling.set_keep_special_tokens(!fields.Get("skip_special_tokens", true));

  if (const Input stop = fields.Get("stop", Input()); stop.is_string()) {
    sampling.add_stop(stop.string());
  } else if (const auto stops = As<std::vector<std::string>>(stop);
             stops && stops->size() <= kMaxStopStrings) {
    sampling.mutable_stop()->Add(stops->begin(), stops->end());
  } else if (!stop.is_null()) {
    fields.Refuse("stop", absl::StrCat("expected a string, or a list of up to ", kMaxStopStrings));
  }
  if (const auto ids = fields.Get("stop_token_ids", std::vector<int32_t>());
      ids.size() > kMaxStopTokens) {
    fields.Refuse("stop_token_ids", absl::StrCat("the limit is ", kMaxStopTokens, " tokens"));
  } else {
    sampling.mutable_stop_token_ids()->Add(ids.begin(), ids.end());
  }
  sampling.set_min_tokens_bans_eos(true);
  fields.Ignore({"stream_interval"});                // It only groups a stream's events.
  fields.Ignore({"spaces_between_special_tokens"});  // Byte-level BPE adds none either way.
}

}  // namespace lockstep::http
