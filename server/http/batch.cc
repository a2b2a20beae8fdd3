#include "server/http/batch.h"

#include <random>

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

v1::GenerateRequest RequestOf(const Batch& batch, size_t prompt) {
  v1::GenerateRequest request = batch.shared;
  request.MergeFrom(batch.prompts[prompt]);
  return request;
}

// Each prompt gets a copy of the shared fields, before the engine can refuse them.
absl::Status Check(const Call& call, const Batch& batch) {
  LS_RETURN_IF_ERROR(call.body().status());
  constexpr size_t kMaxCopiedBytes = 64 << 20;
  if (batch.shared.SpaceUsedLong() * batch.prompts.size() <= kMaxCopiedBytes) {
    return absl::OkStatus();
  }
  return Invalid("the stop lists of all prompts pass the limit of %d bytes", kMaxCopiedBytes);
}

// About what it takes as JSON, where each sample repeats its prompt.
int64_t BytesOf(const Result& result) {
  const int64_t samples = result.sampled.completions_size();
  int64_t numbers = samples * (result.scored.logprobs_size() + result.scored.top_logprobs_size());
  int64_t ids = samples * result.sampled.prompt_token_ids_size();
  for (const v1::Completion& completion : result.sampled.completions()) {
    numbers += completion.logprobs_size() + completion.top_logprobs_size();
    ids += completion.kept_token_ids_size() + completion.routed_experts_size();
  }
  return 64 * numbers + 6 * ids;
}

// The call keeps it for as long as one of its RPCs runs.
class Run : public std::enable_shared_from_this<Run> {
 public:
  Run(Call& call, Batch batch, std::function<Json(const std::vector<Result>&)> translate)
      : call_(call),
        batch_(std::move(batch)),
        translate_(std::move(translate)),
        results_(batch_.prompts.size()) {}

  absl::Status Start() {
    for (size_t i = 0; i < results_.size(); ++i) LS_RETURN_IF_ERROR(Sample(i));
    return absl::OkStatus();
  }

 private:
  absl::Status Sample(size_t i) {
    v1::GenerateRequest request = RequestOf(batch_, i);
    if (batch_.score_top) request.set_prompt_logprobs(*batch_.score_top);
    call_.Ask<v1::GenerateResponse>(
        "Inference/Generate", std::move(request), [self = shared_from_this(), i](auto& response) {
          Result& result = self->results_[i];
          result.scored = std::move(*response.mutable_prompt_logprobs());
          result.sampled = std::move(response);
          return self->Finish(i);
        });
    return absl::OkStatus();
  }

  absl::Status Finish(size_t i) {
    LS_RETURN_IF_ERROR(CheckReplySize(call_, bytes_ += BytesOf(results_[i])));
    if (++finished_ < results_.size()) return absl::OkStatus();
    call_.Later(bytes_, [self = shared_from_this()] {
      return self->call_.Reply(self->translate_(self->results_));
    });
    return absl::OkStatus();
  }

  Call& call_;
  const Batch batch_;
  const std::function<Json(const std::vector<Result>&)> translate_;
  std::vector<Result> results_;
  size_t finished_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace

bool ReadPrompts(const Fields& fields, const std::string& key, Batch& batch) {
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
  const int32_t top_k = fields.Get("top_k", 0);
  sampling.set_top_k(top_k == -1 ? 0 : top_k);
  sampling.set_top_p(fields.Get("top_p", 1.0f));
  sampling.set_min_p(fields.Get("min_p", 0.0f));
  sampling.set_n(fields.Get("n", 1));
  sampling.set_ignore_eos(fields.Get("ignore_eos", false));
  sampling.set_keep_special_tokens(!fields.Get("skip_special_tokens", true));

  if (const Input stop = fields.Get("stop", Input()); stop.is_string()) {
    sampling.add_stop(stop.string());
  } else if (const auto stops = As<std::vector<std::string>>(stop)) {
    sampling.mutable_stop()->Add(stops->begin(), stops->end());
  } else if (!stop.is_null()) {
    fields.Refuse("stop", "expected a string or a short list of strings");
  }
  for (const int32_t id : fields.Get("stop_token_ids", std::vector<int32_t>())) {
    sampling.add_stop_token_ids(id);
  }
  fields.OnlyOff({"frequency_penalty", "presence_penalty", "logit_bias"});
  fields.Ignore({"spaces_between_special_tokens"});  // Byte-level BPE adds none either way.
}

absl::Status RunBatch(Call& call, Batch batch,
                      std::function<Json(const std::vector<Result>&)> translate) {
  LS_RETURN_IF_ERROR(Check(call, batch));
  return std::make_shared<Run>(call, std::move(batch), std::move(translate))->Start();
}

absl::Status StreamBatch(
    Call& call, const Batch& batch,
    const std::function<std::string(int prompt, const v1::GenerateResponse&)>& translate,
    const std::function<std::string()>& last) {
  if (batch.score_top) return Invalid("stream: a prompt's log-probs cannot be streamed");
  LS_RETURN_IF_ERROR(Check(call, batch));
  const auto running = std::make_shared<size_t>(batch.prompts.size());
  for (int i = 0; i < std::ssize(batch.prompts); ++i) {
    call.Stream(RequestOf(batch, i), std::bind_front(translate, i), [&call, running, last] {
      return --*running > 0 ? absl::OkStatus() : call.EndStream(last());
    });
  }
  return absl::OkStatus();
}

absl::Status CheckReplySize(const Call& call, int64_t bytes) {
  const int limit = call.api().options.max_output_mb;
  if (bytes <= int64_t{limit} << 20) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the reply would pass --max-output-mb, ", limit, "; ask for less"));
}

std::string NewRequestId() {
  thread_local std::mt19937_64 random(std::random_device{}());
  return absl::StrFormat("%016x%016x", random(), random());
}

std::optional<int32_t> StopToken(const v1::Completion& completion,
                                 const google::protobuf::RepeatedField<int32_t>& candidates) {
  if (completion.finish_reason() != "stop" || completion.token_ids().empty()) return std::nullopt;
  const int32_t last = *completion.token_ids().rbegin();
  return std::ranges::count(candidates, last) > 0 ? std::optional(last) : std::nullopt;
}

}  // namespace lockstep::http
