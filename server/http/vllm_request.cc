#include "server/http/vllm_request.h"

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/http/routes.h"

namespace lockstep::http::vllm {

namespace {

// vLLM turns them on for the whole server. Here a request can say for itself.
void ReadSamplingMask(const Fields& fields, bool by_default, bool logprobs,
                      v1::GenerateRequest& request) {
  const std::optional<bool> asked = fields.Get<bool>("return_sampling_mask");
  request.set_omit_kept_token_ids(!asked.value_or(by_default));
  if (asked != true) return;
  if (logprobs && request.logprobs_mode() != v1::LOGPROBS_MODE_PROCESSED) {
    fields.Refuse("return_sampling_mask",
                  "with logprobs it needs --logprobs-mode processed_logprobs");
  }
  request.set_logprobs_mode(v1::LOGPROBS_MODE_PROCESSED);
}

bool StreamsUsage(const Fields& body) {
  const Fields options = body.Section("stream_options");
  options.OnlyOff({"continuous_usage_stats", "include_obfuscation"});
  return options.Get("include_usage", false);
}

std::string RankedEntry(int32_t token, float logprob, int rank, const std::string& text) {
  return absl::StrCat("\"", token, R"(":{"logprob":)", JsonFloat(logprob), R"(,"rank":)", rank,
                      R"(,"decoded_token":)", JsonQuoted(text), "}");
}

}  // namespace

RoutedExperts Shape::Routes() const {
  using enum RoutedExperts::Encoding;
  const bool npy = call->api().options.routes_format == RoutesFormat::kNpy;
  return {call->engine().model().spec, npy ? kNpy : kPrimeRl, first_route};
}

absl::StatusOr<Shape> ReadRequest(const Call& call, const Fields& fields, bool masks_by_default,
                                  Batch& batch) {
  LS_RETURN_IF_ERROR(CheckModel(call));
  v1::GenerateRequest& request = batch.shared;
  v1::SamplingParams& sampling = *request.mutable_sampling();
  ReadSharedSampling(fields, sampling);
  if (const auto most = fields.Get<int32_t>("max_tokens")) sampling.set_max_tokens(*most);
  sampling.set_min_tokens(fields.Get("min_tokens", 0));
  sampling.set_repetition_penalty(fields.Get("repetition_penalty", 1.0f));
  sampling.set_keep_stop(fields.Get("include_stop_str_in_output", false));
  if (const auto seed = fields.Get("seed", UINT64_MAX); seed != UINT64_MAX) sampling.set_seed(seed);
  fields.OnlyOff({"bad_words", "allowed_token_ids", "structured_outputs", "use_beam_search",
                  "logits_processors", "extra_args", "vllm_xargs", "flat_logprobs"});
  fields.Ignore({"detokenize", "output_kind", "skip_clone"});

  const ServerOptions& options = call.api().options;
  constexpr v1::LogprobsMode kModes[] = {v1::LOGPROBS_MODE_TEMPERATURE, v1::LOGPROBS_MODE_RAW,
                                         v1::LOGPROBS_MODE_PROCESSED};
  const std::optional<int> top = fields.Get<int32_t>("logprobs");
  if (top.value_or(0) < 0) fields.Refuse("logprobs", "expected 0 or more");
  if (top) request.set_logprobs_mode(kModes[static_cast<int>(options.logprobs_mode)]);
  request.set_top_logprobs(top.value_or(0));
  request.set_return_routed_experts(options.return_routed_experts);
  request.set_request_id(call.body().Get("request_id", "cmpl-" + NewRequestId()));
  ReadSamplingMask(fields, masks_by_default, top.has_value(), request);
  const std::optional<int> prompt_top = fields.Get<int32_t>("prompt_logprobs");
  if (prompt_top.value_or(0) < 0) fields.Refuse("prompt_logprobs", "expected 0 or more");
  if (prompt_top) request.set_prompt_logprobs(*prompt_top);
  // A salt keeps old weights' keys from being used, which here they never are.
  call.body().Ignore({"user", "priority", "cache_salt"});
  batch.stream = call.body().Get("stream", false);
  return Shape{.call = &call,
               .request = request,
               .stream = batch.stream,
               .streams_usage = StreamsUsage(call.body()),
               .logprobs = top.has_value(),
               .prompt_logprobs = prompt_top};
}

void PromptLogProbs::Add(const Shape& shape, const Prompt& prompt,
                         const v1::ScoreResponse& scores) {
  if (!shape.prompt_logprobs) return;
  if (positions_.empty()) positions_.Add("null");
  for (int row = 0; row < scores.logprobs_size(); ++row) {
    const int32_t own = prompt.token_ids[prompt.scored + row + 1];
    std::string entries =
        RankedEntry(own, Finite(scores.logprobs(row)), scores.ranks(row), shape.Spell(own));
    for (int rank = 1; const auto& [token, logprob] : Top(scores, row, *shape.prompt_logprobs)) {
      if (token != own) {
        absl::StrAppend(&entries, ",", RankedEntry(token, logprob, rank, shape.Spell(token)));
      }
      ++rank;
    }
    positions_.Add("{", entries, "}");
  }
}

int64_t PromptLogProbs::LeastBytes(const Shape& shape, int64_t prompt_tokens) {
  if (!shape.prompt_logprobs) return 0;
  return (prompt_tokens - 1) * std::max(*shape.prompt_logprobs, 1) *
         std::ssize(RankedEntry(0, 0, 1, ""));
}

void Choice::AddToLists(const v1::Completion& delta) {
  for (const int32_t token : delta.token_ids()) token_ids_.Add(token);
  std::span<const int32_t> kept = SpanOf(delta.kept_token_ids());
  for (const int32_t count : delta.kept_counts()) {
    if (count == 0) continue;  // Nothing is truncated, at any position.
    masks_.Add("[", absl::StrJoin(kept.first(count), ","), "]");
    kept = kept.subspan(count);
  }
  routes_.Append(SpanOf(delta.routed_experts()));
}

void Choice::ClearLists() {
  token_ids_ = masks_ = {};
  routes_ = shape_.Routes();
}

JsonObject Choice::Begin() const {
  return JsonObject()
      .Add("index", index())
      .Add("finish_reason", OrNull(finish_reason()))
      .Add("weight_versions", finished() ? WeightSpans() : Json());
}

Json Usage(const TokenCounts& counts) {
  return {{"prompt_tokens", counts.prompt},
          {"completion_tokens", counts.completion},
          {"total_tokens", counts.prompt + counts.completion},
          {"prompt_tokens_details", {{"cached_tokens", counts.cached}}}};
}

}  // namespace lockstep::http::vllm
