// OpenAI's /v1/chat/completions, with vLLM's and SGLang's additions.

#include "base/status.h"
#include "server/http/chat/chat_reply.h"
#include "server/http/chat/chat_request.h"
#include "server/http/context.h"
#include "server/http/routes.h"

namespace lockstep::http {
namespace chat {
namespace {

std::optional<int> ReadLogProbs(const Fields& body) {
  const int top = vllm::ReadTopCount(body, "top_logprobs").value_or(0);
  if (body.Get("logprobs", false)) return top;
  if (top > 0) body.Refuse("top_logprobs", "it needs logprobs to be true");
  return std::nullopt;
}

// As in vLLM, a limit that passes the context is lowered.
void ReadLimit(Call& call, Batch& batch) {
  if (const auto most = call.body().Get<int32_t>("max_completion_tokens")) {
    batch.shared.mutable_sampling()->set_max_tokens(*most);
    call.names().Rename("sampling.max_tokens", "max_completion_tokens");
  }
}

// Whether the reply's tool calls are to be parsed.
bool ReadToolChoice(const Fields& body) {
  const Input choice = body.Get("tool_choice", Input(R"("auto")"));
  const std::string name = choice.is_string() ? choice.string() : "";
  if (name != "auto" && name != "none") {
    body.Refuse("tool_choice", R"(only "auto" and "none" are implemented, since a forced call )"
                               "needs constrained decoding");
  }
  return name == "auto";
}

// Only a client of SGLang asks for meta_info, so there SGLang's conventions hold.
void ReadMetaInfo(const Call& call, Batch& batch, ChatShape& shape) {
  const Fields& body = call.body();
  sglang::Shape meta{.model = &call.engine().model(),
                     .id = batch.shared.request_id(),
                     .logprobs = shape.logprobs,
                     .top_logprobs = batch.shared.top_logprobs()};
  sglang::ReadRoutes(call, batch, meta);
  if (!body.Get("return_meta_info", false)) {
    if (meta.routes) body.Refuse("return_routed_experts", "it needs return_meta_info");
    body.OnlyOff({"custom_params"});
    return;
  }
  if (shape.stream) body.Refuse("return_meta_info", "it cannot be streamed");
  if (!batch.shared.omit_kept_token_ids()) {
    body.Refuse("return_sampling_mask", "with return_meta_info it is not implemented");
  }
  batch.shared.set_logprobs_mode(v1::LOGPROBS_MODE_TEMPERATURE);
  batch.shared.set_omit_kept_token_ids(false);
  sglang::FollowConventions(body, batch.shared);
  batch.checks.emplace_back([&call](int, const v1::GenerateRequest& request) {
    return CheckRoomAsSglang(call, request, request.sampling().has_max_tokens());
  });
  meta.sampling = std::make_shared<v1::SamplingParams>(batch.shared.sampling());
  shape.meta_info = std::move(meta);
}

void ReadSglangFields(const Call& call, Batch& batch, ChatShape& shape) {
  const Fields& body = call.body();
  if (const auto id = body.Get<std::string>("rid")) {
    batch.shared.set_request_id(*id);
    shape.request.set_request_id(*id);
  }
  if (body.Get("no_stop_trim", false)) batch.shared.mutable_sampling()->set_keep_stop(true);
  shape.prompt_ids_in_choices = body.Get("return_prompt_token_ids", false);
  ReadMetaInfo(call, batch, shape);
  body.OnlyOff({"regex", "ebnf", "stop_regex", "lora_path", "session_params", "thinking", "task",
                "custom_logit_processor", "watermark", "use_audio_in_video", "images_config",
                "video_config", "max_dynamic_patch", "min_dynamic_patch", "doc_split_options",
                "bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank"});
  body.OnlyOff({"return_hidden_states", "return_indexer_topk", "return_cached_tokens_details",
                "return_spec_tokens_details", "return_input_ids_in_sglext",
                "return_output_ids_in_sglext", "sampling_logprobs_mode",
                "return_flat_raw_output_top_logprobs", "return_flat_raw_sampling_mask"});
  // They only cut a stream differently, choose a cache or a rank, or encode what is refused above.
  body.Ignore({"stream_reasoning", "extra_key", "routed_dp_rank",
               "return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask_b64"});
}

std::string TailOf(const Tokenizer* tokenizer, std::span<const int32_t> ids) {
  constexpr size_t kTokens = 16;  // enough for <think> and its newlines, even byte by byte
  if (tokenizer == nullptr) return "";
  return tokenizer->Decode(ids.last(std::min(kTokens, ids.size())), /*skip_special_tokens=*/false);
}

// If a tag is a special token, the parser sees it only if those are spelled out.
bool HasSpecialTags(const Tokenizer* tokenizer, const ReplySyntax& syntax) {
  if (tokenizer == nullptr) return false;
  std::string tags;
  if (syntax.reasoning != Reasoning::kNone) tags.append(kThink).append(kThinkEnd);
  if (syntax.tool_calls) tags.append(kCall).append(kCallEnd).append(kArgumentTags);
  const auto ids = tokenizer->Encode(tags, /*add_special_tokens=*/false);
  return ids.ok() && tokenizer->Decode(*ids, true) != tokenizer->Decode(*ids, false);
}

// Some folders of gpt-oss list only <|return|> as an end of sequence, and the model would then go
// on to make up the result of its call.
void SampleForHarmony(const HarmonySyntax& syntax, Batch& batch, ChatShape& shape) {
  v1::SamplingParams& sampling = *batch.shared.mutable_sampling();
  sampling.set_keep_special_tokens(true);
  if (sampling.ignore_eos()) return;
  sampling.add_stop_token_ids(syntax.IdOf(Marker::kReturn));
  sampling.add_stop_token_ids(syntax.IdOf(Marker::kCall));
  if (shape.meta_info) shape.meta_info->sampling = std::make_shared<v1::SamplingParams>(sampling);
}

}  // namespace
}  // namespace chat

absl::Status ChatCompletions(Call& call) {
  const Fields& body = call.body();
  Batch batch;
  const vllm::RouteOptions route{.logprobs = chat::ReadLogProbs(body),
                                 .id_prefix = "chatcmpl-",
                                 .any_model = body.Get("return_meta_info", false)};
  LS_ASSIGN_OR_RETURN(vllm::Shape common, vllm::ReadOpenAiRequest(call, route, batch));
  LS_ASSIGN_OR_RETURN(const chat::ChatRequest request, chat::ChatRequest::Read(call));
  chat::ChatShape shape{std::move(common)};
  chat::ReadLimit(call, batch);
  chat::ReadSglangFields(call, batch, shape);
  const bool parse_calls = chat::ReadToolChoice(body);
  const bool parse_reasoning = body.Get("separate_reasoning", true);
  const bool return_text = body.Get("return_prompt_text", false);
  const auto ids = body.Get<std::vector<int32_t>>("input_ids");
  shape.include_reasoning = body.Get("include_reasoning", true);
  shape.parallel_tool_calls = body.Get("parallel_tool_calls", true);
  batch.add_special_tokens = body.Get("add_special_tokens", false);
  body.OnlyOff({"echo", "functions", "function_call", "audio", "prediction", "web_search_options"});
  // These concern OpenAI's storage, billing and routing.
  body.Ignore({"store", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"});
  LS_RETURN_IF_ERROR(body.status());

  // Miles keeps the tokens of earlier turns, since rendering those again may change them.
  v1::GenerateRequest& prompt = batch.prompts.emplace_back();
  call.names().Rename("prompt_token_ids", ids ? "input_ids" : "messages");
  if (ids) {
    prompt.mutable_prompt_token_ids()->Add(ids->begin(), ids->end());
  } else {
    LS_ASSIGN_OR_RETURN(*prompt.mutable_prompt(), request.Render());
    if (return_text) shape.prompt_text = prompt.prompt();
  }
  shape.harmony = request.Harmony(parse_calls);
  if (shape.harmony) {
    shape.harmony->reasoning = parse_reasoning;
    chat::SampleForHarmony(*shape.harmony, batch, shape);
    return RunBatch(call, batch, chat::NewChatFormat(std::move(shape)));
  }
  LS_ASSIGN_OR_RETURN(shape.syntax, request.SyntaxAfter(ids ? chat::TailOf(shape.tokenizer(), *ids)
                                                            : prompt.prompt(),
                                                        parse_calls));
  if (!parse_reasoning) shape.syntax.reasoning = chat::Reasoning::kNone;
  if (chat::HasSpecialTags(shape.tokenizer(), shape.syntax)) {
    batch.shared.mutable_sampling()->set_keep_special_tokens(true);
  }
  return RunBatch(call, batch, chat::NewChatFormat(std::move(shape)));
}

}  // namespace lockstep::http
