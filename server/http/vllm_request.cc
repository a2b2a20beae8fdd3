#include "server/http/vllm_request.h"

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/http/context.h"
#include "server/http/routes.h"
#include "server/http/shared_fields.h"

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

void ReadSampling(const Fields& fields, v1::SamplingParams& sampling) {
  ReadSharedSampling(fields, sampling);
  for (auto& entry : *sampling.mutable_logit_bias()) {
    entry.second = std::min(entry.second, kMaxLogitBias);
  }
  if (const auto most = fields.Get<int32_t>("max_tokens")) sampling.set_max_tokens(*most);
  sampling.set_min_tokens(fields.Get("min_tokens", 0));
  sampling.set_keep_stop(fields.Get("include_stop_str_in_output", false));
  if (const auto seed = fields.Get("seed", UINT64_MAX); seed != UINT64_MAX) sampling.set_seed(seed);
  fields.Only("thinking_token_budget", -1);
  fields.OnlyOff({"bad_words", "allowed_token_ids", "structured_outputs", "repetition_detection",
                  "use_beam_search", "logits_processors", "logprob_token_ids",
                  "prompt_logprob_start", "extra_args", "vllm_xargs"});
  // These steer vLLM's insides, or a watermark that a server must be started with.
  fields.Ignore({"detokenize", "output_kind", "skip_clone", "flat_logprobs",
                 "skip_reading_prefix_cache", "output_text_buffer_length", "watermarking"});
}

void ReadStreaming(const Fields& body, Shape& shape) {
  shape.stream = body.Get("stream", false);
  const Fields options = body.Section("stream_options");
  shape.streams_usage = options.Get("include_usage", false);
  shape.usage_in_events = options.Get("continuous_usage_stats", false) && shape.streams_usage;
  options.OnlyOff({"include_obfuscation"});
}

int ReadFirstRoute(const Fields& fields, Batch& batch) {
  constexpr const char* kKey = "routed_experts_prompt_start";
  const int first = fields.Get(kKey, 0);
  if (first < 0) fields.Refuse(kKey, "expected 0 or more");
  batch.checks.emplace_back([first, path = fields.Path(kKey)](int, const auto& request) {
    return CheckPosition(path, first, request);
  });
  return first;
}

std::optional<Truncation> ReadTruncation(const Call& call) {
  constexpr const char* kKey = "truncate_prompt_tokens";
  const Fields& body = call.body();
  const auto side = body.Get<std::string>("truncation_side", "left");
  if (side != "left" && side != "right") body.Refuse("truncation_side", "expected left or right");
  const std::optional<int> tokens = body.Get<int32_t>(kKey);
  if (!tokens) return std::nullopt;
  const int context = call.info().max_model_len();
  if (*tokens < -1 || *tokens == 0 || *tokens > context) {
    body.Refuse(kKey, absl::StrCat("expected -1, or 1 to max_model_len, ", context));
  }
  return Truncation{.tokens = tokens == -1 ? std::nullopt : tokens, .keeps_end = side == "left"};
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

std::optional<int> ReadTopCount(const Fields& fields, const std::string& key) {
  const std::optional<int> count = fields.Get<int32_t>(key);
  if (count.value_or(0) < 0) {
    fields.Refuse(key, "expected 0 or more; -1, for the whole vocabulary, is not implemented");
  }
  return count;
}

absl::StatusOr<Shape> ReadRequest(Call& call, const Fields& fields, const RouteOptions& route,
                                  Batch& batch) {
  if (!route.any_model) LS_RETURN_IF_ERROR(CheckModel(call));
  const Fields& body = call.body();
  body.Ignore({"model"});
  v1::GenerateRequest& request = batch.shared;
  ReadSampling(fields, *request.mutable_sampling());
  call.names().Rename("sampling.", fields.Path(""));
  call.names().Rename("prompt_logprobs", fields.Path("prompt_logprobs"));

  const ServerOptions& options = call.api().options;
  constexpr v1::LogprobsMode kModes[] = {v1::LOGPROBS_MODE_TEMPERATURE, v1::LOGPROBS_MODE_RAW,
                                         v1::LOGPROBS_MODE_PROCESSED};
  Shape shape{.call = &call,
              .logprobs = route.logprobs.has_value(),
              .prompt_logprobs = ReadTopCount(fields, "prompt_logprobs"),
              .token_ids = body.Get("return_token_ids", false),
              .first_route = ReadFirstRoute(fields, batch)};
  if (shape.logprobs) request.set_logprobs_mode(kModes[static_cast<int>(options.logprobs_mode)]);
  request.set_top_logprobs(route.logprobs.value_or(0));
  if (shape.prompt_logprobs) request.set_prompt_logprobs(*shape.prompt_logprobs);
  ReadSamplingMask(fields, route.masks_by_default, shape.logprobs, request);
  request.set_return_routed_experts(options.return_routed_experts);
  request.set_request_id(body.Get("request_id", route.id_prefix + NewRequestId()));
  ReadStreaming(body, shape);
  batch.stream = shape.stream;
  body.OnlyOff({"kv_transfer_params", "ec_transfer_params"});
  // A salt keeps old weights' keys from being used, which here they never are.
  body.Ignore({"user", "session_id", "priority", "cache_salt"});
  shape.request = request;
  return shape;
}

absl::StatusOr<Shape> ReadOpenAiRequest(Call& call, const RouteOptions& route, Batch& batch) {
  const Fields& body = call.body();
  LS_ASSIGN_OR_RETURN(Shape shape, ReadRequest(call, body, route, batch));
  shape.spell_ids = body.Get("return_tokens_as_token_ids", false);
  batch.truncation = ReadTruncation(call);
  body.Only("response_format", {{"type", "text"}});
  body.Ignore({"return_weight_versions"});  // They always are.
  // vLLM reads these only in a beam search, or on its routes that render.
  body.Ignore({"length_penalty", "return_token_offsets", "mm_payload", "return_mm_kwargs"});
  return shape;
}

void PromptLogProbs::Add(const Shape& shape, const Prompt& prompt,
                         const v1::ScoreResponse& scores) {
  if (!shape.prompt_logprobs) return;
  if (!speller_) {
    positions_.Add("null");
    speller_.emplace(shape.Speller()).Push(prompt.token_ids[0]);
  }
  for (int row = 0; row < scores.logprobs_size(); ++row) {
    const int32_t own = prompt.token_ids[prompt.scored + row + 1];
    std::string others;
    for (int rank = 1; const auto& [token, logprob] : Top(scores, row, *shape.prompt_logprobs)) {
      if (token != own) {
        absl::StrAppend(&others, ",", RankedEntry(token, logprob, rank, speller_->Peek(token)));
      }
      ++rank;
    }
    const float logprob = Finite(scores.logprobs(row));
    positions_.Add("{", RankedEntry(own, logprob, scores.ranks(row), speller_->Push(own)), others,
                   "}");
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
    // With 0 nothing is truncated, at any position. A chat's meta_info may want the sets alone.
    if (count == 0 || shape_.request.omit_kept_token_ids()) continue;
    masks_.Add("[", absl::StrJoin(kept.first(count), ","), "]");
    kept = kept.subspan(count);
  }
  routes_.Append(SpanOf(delta.routed_experts()));
}

void Choice::ClearLists() {
  token_ids_ = masks_ = {};
  routes_.Clear();
}

JsonObject Choice::Begin(const std::string& reason) const {
  return JsonObject()
      .Add("index", index())
      .Add("finish_reason", OrNull(reason))
      .Add("stop_reason", StopReason())
      .Add("weight_versions", finished() ? WeightSpans() : Json());
}

Json Choice::StopReason() const {
  const auto token = StopToken(SpanOf(shape_.request.sampling().stop_token_ids()));
  return token ? Json(*token) : OrNull(stop_string());
}

Json Choice::EventUsage() const {
  if (!shape_.usage_in_events) return nullptr;
  return Usage({std::ssize(prompt().token_ids), tokens(), prompt().cached_tokens});
}

Json Usage(const TokenCounts& counts) {
  return {{"prompt_tokens", counts.prompt},
          {"completion_tokens", counts.completion},
          {"total_tokens", counts.prompt + counts.completion},
          {"prompt_tokens_details", {{"cached_tokens", counts.cached}}}};
}

}  // namespace lockstep::http::vllm
