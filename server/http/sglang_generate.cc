// SGLang's /generate.

#include <map>

#include "base/status.h"
#include "server/http/batch.h"
#include "server/http/routed_experts.h"
#include "server/http/routes.h"

namespace lockstep::http {
namespace {

// What a reply needs to know of its request.
struct Shape {
  const Call* call = nullptr;
  v1::GenerateRequest request;
  bool logprobs = false;
  bool token_texts = false;
  int first_scored = -1;
};

Json Entry(const Shape& shape, const Json& logprob, int32_t token) {
  const Tokenizer* tokenizer = shape.call->engine().model().tokenizer.get();
  const bool text = shape.token_texts && tokenizer != nullptr;
  return Json::array({logprob, token, text ? Json(tokenizer->Decode({&token, 1}, false)) : Json()});
}

// `from` is a Completion or a ScoreResponse.
template <typename Message>
Json TopEntries(const Shape& shape, const Message& from, int row) {
  const int top = shape.request.top_logprobs();
  Json entries = Json::array();
  for (int i = row * top; i < (row + 1) * top; ++i) {
    entries.push_back(Entry(shape, from.top_logprobs(i), from.top_token_ids(i)));
  }
  return entries;
}

// The first entry has no log-prob, wherever it stands in the prompt.
void AddLogProbs(const Shape& shape, const Result& result, const v1::Completion& completion,
                 Json& meta) {
  const bool top = shape.request.top_logprobs() > 0;
  Json input = Json::array(), output = Json::array();
  const auto& prompt = result.sampled.prompt_token_ids();
  for (int i = shape.first_scored; result.is_scored() && i >= 0 && i < prompt.size(); ++i) {
    const bool first = i == shape.first_scored;
    input.push_back(Entry(shape, first ? Json() : Json(result.scored.logprobs(i - 1)), prompt[i]));
    if (top) {
      meta["input_top_logprobs"].push_back(first ? Json()
                                                 : TopEntries(shape, result.scored, i - 1));
    }
  }
  for (int i = 0; i < completion.token_ids_size(); ++i) {
    output.push_back(Entry(shape, completion.logprobs(i), completion.token_ids(i)));
    if (top) meta["output_top_logprobs"].push_back(TopEntries(shape, completion, i));
  }
  meta["input_token_logprobs"] = std::move(input);
  meta["output_token_logprobs"] = std::move(output);
}

// slime's extension. Where sampling is greedy, the token is all that was kept.
void AddKeptSets(const Shape& shape, const v1::Completion& completion, Json& meta) {
  const bool greedy = shape.request.sampling().temperature() == 0;
  if (!greedy && completion.kept_token_ids().empty()) return;
  const auto& ids = greedy ? completion.token_ids() : completion.kept_token_ids();
  std::vector<int32_t> offsets = {0};
  for (const int32_t count : completion.kept_counts()) {
    offsets.push_back(offsets.back() + (greedy ? 1 : count));
  }
  meta["top_p_token_ids"] = Base64({ids.begin(), ids.end()});
  meta["top_p_token_offsets"] = Base64(offsets);
}

Json FinishReason(const Shape& shape, const v1::Completion& completion) {
  const std::string& type = completion.finish_reason();
  if (type.empty()) return nullptr;
  if (type == "length") return {{"type", type}, {"length", completion.token_ids_size()}};
  if (type == "abort") return {{"type", type}, {"message", "Aborted"}};
  const v1::SamplingParams& sampling = shape.request.sampling();
  std::optional<int32_t> token = StopToken(completion, sampling.stop_token_ids());
  if (!token && !sampling.ignore_eos()) {
    token = StopToken(completion, shape.call->info().eos_token_ids());
  }
  return {{"type", type}, {"matched", token ? Json(*token) : Json(completion.stop_string())}};
}

Json Output(const Shape& shape, const Result& result, const v1::Completion& completion) {
  const auto& versions = completion.weight_versions();
  Json meta = {{"id", shape.request.request_id()},
               {"finish_reason", FinishReason(shape, completion)},
               {"prompt_tokens", result.sampled.prompt_token_ids_size()},
               {"completion_tokens", completion.token_ids_size()},
               {"cached_tokens", result.sampled.cached_tokens()},
               {"weight_version", versions.empty() ? shape.call->WeightVersion()
                                                   : versions.rbegin()->weight_version()}};
  if (shape.logprobs) AddLogProbs(shape, result, completion, meta);
  if (shape.request.logprobs_mode() == v1::LOGPROBS_MODE_PROCESSED) {
    AddKeptSets(shape, completion, meta);
  }
  if (!completion.routed_experts().empty() && !completion.finish_reason().empty()) {
    meta["routed_experts"] = Int32Routes(shape.call->engine().model().config, completion);
  }
  return {{"text", completion.text()},
          {"output_ids", completion.token_ids()},
          {"meta_info", std::move(meta)}};
}

void ReadSampling(const Fields& fields, v1::GenerateRequest& request) {
  v1::SamplingParams& sampling = *request.mutable_sampling();
  ReadSharedSampling(fields, sampling);
  // Null means until the context is full.
  if (const auto most = fields.Get<int>("max_new_tokens")) sampling.set_max_tokens(*most);
  if (!fields.Has("max_new_tokens")) sampling.set_max_tokens(128);
  sampling.set_min_tokens(fields.Get("min_new_tokens", 0));
  sampling.set_keep_stop(fields.Get("no_stop_trim", false));
  if (const auto seed = fields.Get<uint64_t>("sampling_seed")) sampling.set_seed(*seed);
  if (sampling.ignore_eos()) sampling.clear_stop_token_ids();  // In SGLang it covers those too.
  if (fields.Section("custom_params").Get("return_top_p_token_ids", false)) {
    request.set_logprobs_mode(v1::LOGPROBS_MODE_PROCESSED);
  }
  fields.Only("repetition_penalty", 1);  // SGLang's spares the prompt's tokens, and ours does not.
  fields.OnlyOff({"json_schema", "regex", "ebnf", "structural_tag", "stop_regex"});
  fields.Ignore({"stream_interval"});
}

// Each event holds the whole sample so far.
absl::Status Stream(Call& call, const Batch& batch, const Shape& shape, bool indexed) {
  struct SoFar {
    std::map<int, Result> prompts;
    std::map<int, v1::Completion> samples;
  };
  const auto translate = [shape, indexed, so_far = std::make_shared<SoFar>()](
                             int prompt, const v1::GenerateResponse& response) {
    Result& result = so_far->prompts[prompt];
    if (!response.prompt_token_ids().empty()) result.sampled = response;
    std::string events;
    for (const v1::Completion& delta : response.completions()) {
      const int index = prompt * shape.request.sampling().n() + delta.index();
      v1::Completion& sample = so_far->samples[index];
      const std::string text = sample.text() + delta.text();
      sample.MergeFrom(delta);
      sample.set_text(text);
      Json output = Output(shape, result, sample);
      if (indexed) output["index"] = index;
      events += Event(output);
      if (!sample.finish_reason().empty()) so_far->samples.erase(index);
    }
    return events;
  };
  return StreamBatch(call, batch, translate, [] { return ""; });
}

}  // namespace

absl::Status SglangGenerate(Call& call) {
  const Fields& body = call.body();
  Batch batch;
  const bool text = body.Get<Input>("text").has_value();
  if (text == body.Get<Input>("input_ids").has_value()) {
    body.Refuse("text", "give either it or input_ids");
  }
  const bool one_prompt = ReadPrompts(body, text ? "text" : "input_ids", batch);

  v1::GenerateRequest& request = batch.shared;
  ReadSampling(body.Section("sampling_params"), request);
  request.set_request_id(body.Get("rid", NewRequestId()));
  request.set_return_routed_experts(body.Get("return_routed_experts", false));
  Shape shape{.call = &call,
              .logprobs = body.Get("return_logprob", false),
              .token_texts = body.Get("return_text_in_logprobs", false),
              .first_scored = body.Get("logprob_start_len", -1)};
  const int top = body.Get("top_logprobs_num", 0);
  if (shape.logprobs) request.set_top_logprobs(top);
  const bool only_scores =
      request.sampling().has_max_tokens() && request.sampling().max_tokens() == 0;
  if ((shape.logprobs && shape.first_scored >= 0) || only_scores) {
    batch.score_top = request.top_logprobs();
  }
  shape.request = request;
  body.OnlyOff({"token_ids_logprob", "image_data", "video_data", "audio_data", "input_embeds",
                "lora_path", "lora_id", "custom_logit_processor", "session_params",
                "return_hidden_states", "return_bytes", "return_entropy", "background",
                "routed_experts_start_len", "return_indexer_topk"});
  body.Ignore({"model", "log_metrics", "no_logs", "priority", "extra_key", "routing_key",
               "data_parallel_rank", "routed_dp_rank", "custom_labels", "conversation_id"});

  const bool alone = one_prompt && request.sampling().n() == 1;
  if (body.Get("stream", false)) return Stream(call, batch, shape, !alone);
  return RunBatch(call, std::move(batch), [shape, alone](const std::vector<Result>& results) {
    Json outputs = Json::array();
    for (const Result& result : results) {
      for (const v1::Completion& completion : result.sampled.completions()) {
        outputs.push_back(Output(shape, result, completion));
      }
    }
    return alone ? std::move(outputs[0]) : std::move(outputs);
  });
}

}  // namespace lockstep::http
