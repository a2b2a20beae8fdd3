// SGLang's /generate.

#include <cmath>

#include "base/status.h"
#include "runtime/spec/temperature.h"
#include "server/http/batch.h"
#include "server/http/routed_experts.h"
#include "server/http/routes.h"

namespace lockstep::http {
namespace {

using std::operator""sv;

// What a reply needs to know of its request.
struct SglangShape {
  const Call* call = nullptr;
  v1::GenerateRequest request;
  bool stream = false;
  bool alone = false;  // The reply is one sample, and no list of them.
  bool logprobs = false;
  bool token_texts = false;
  int first_scored = -1;

  const ModelInfo& model() const { return call->engine().model(); }
  RoutedExperts Routes() const { return {model().spec, RoutedExperts::Encoding::kInt32}; }
};

// The log-probs of a prompt or of an output.
class Entries {
 public:
  explicit Entries(const SglangShape& shape) : shape_(shape) {}

  // A prompt's first entry has no log-prob, wherever it stands in the prompt.
  void AddFirst(int32_t token) {
    own_.Add(Entry(NAN, token));
    top_.Add("null");
  }
  // `from` is a Completion or a ScoreResponse.
  template <typename Message>
  void Add(int32_t token, const Message& from, int row) {
    own_.Add(Entry(from.logprobs(row), token));
    const int top = shape_.request.top_logprobs();
    if (top == 0) return;
    JsonList likeliest;
    for (int i = row * top; i < (row + 1) * top; ++i) {
      likeliest.Add(Entry(from.top_logprobs(i), from.top_token_ids(i)));
    }
    top_.Add(std::string(likeliest.text()));
  }

  void Write(const char* own_key, const char* top_key, JsonObject& meta) const {
    meta.AddText(own_key, own_.text());
    if (shape_.request.top_logprobs() > 0 && !top_.empty()) meta.AddText(top_key, top_.text());
  }

 private:
  std::string Entry(float logprob, int32_t token) const {
    const std::string text = shape_.token_texts
                                 ? JsonQuoted(shape_.model().tokenizer->Decode({&token, 1}, false))
                                 : "null";
    return absl::StrCat("[", JsonFloat(logprob), ",", token, ",", text, "]");
  }

  const SglangShape& shape_;
  JsonList own_, top_;
};

// slime's extension. Where sampling is greedy, the token is all that was kept.
class KeptSets {
 public:
  KeptSets() { AppendOffset(); }

  void Add(const v1::Completion& delta, bool greedy) {
    if (delta.kept_counts().empty()) return;
    const auto& ids = greedy ? delta.token_ids() : delta.kept_token_ids();
    ids_.Append({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int32_t)});
    for (const int32_t count : delta.kept_counts()) {
      total_ += greedy ? 1 : count;
      AppendOffset();
    }
  }

  void Write(JsonObject& meta) const {
    if (total_ == 0) return;
    meta.AddText("top_p_token_ids", ids_.text()).AddText("top_p_token_offsets", offsets_.text());
  }

 private:
  void AppendOffset() { offsets_.Append({reinterpret_cast<const char*>(&total_), sizeof(total_)}); }

  JsonBase64 ids_, offsets_;  // int32, little-endian
  uint32_t total_ = 0;
};

class SglangSample final : public Sample {
 public:
  SglangSample(const Prompt& prompt, int index, const SglangShape& shape, const Entries& input)
      : Sample(prompt, index),
        shape_(shape),
        input_(input),
        output_(shape),
        routes_(shape.Routes()) {}

  absl::Cord text() const override {
    JsonObject object;
    if (shape_.model().tokenizer != nullptr) object.AddText("text", text_.text());
    object.AddText("output_ids", ids_.text()).AddText("meta_info", MetaInfo());
    if (shape_.stream && !shape_.alone) object.Add("index", index());
    return object.text();
  }

  // Each event holds the whole sample so far. A long prompt's routes arrive before any token.
  absl::Cord TakeEvent() override { return tokens() > 0 || finished() ? text() : absl::Cord(); }

 private:
  void AddToLists(const v1::Completion& delta) override {
    text_.Append(delta.text());
    for (int i = 0; i < delta.token_ids_size(); ++i) {
      ids_.Add(delta.token_ids(i));
      if (shape_.logprobs) output_.Add(delta.token_ids(i), delta, i);
    }
    kept_.Add(delta, IsGreedy(shape_.request.sampling().temperature()));
    routes_.Append(SpanOf(delta.routed_experts()));
  }

  absl::Cord MetaInfo() const {
    JsonObject meta;
    meta.Add("id", shape_.request.request_id())
        .Add("finish_reason", FinishReason())
        .Add("prompt_tokens", prompt().token_ids.size())
        .Add("completion_tokens", tokens())
        .Add("cached_tokens", prompt().cached_tokens);
    const Json spans = WeightSpans();
    if (!spans.empty()) meta.Add("weight_version", spans.back()["version"]);
    meta.Add("weight_versions", spans);
    if (!prompt().scored_by.is_null()) meta.Add("prompt_logprobs_weights", prompt().scored_by);
    if (shape_.logprobs) {
      input_.Write("input_token_logprobs", "input_top_logprobs", meta);
      output_.Write("output_token_logprobs", "output_top_logprobs", meta);
    }
    kept_.Write(meta);
    if (finished() || !shape_.stream) {
      if (const absl::Cord routes = routes_.text(); !routes.empty()) {
        meta.AddText("routed_experts", routes);
      }
    }
    return meta.text();
  }

  Json FinishReason() const {
    const std::string& type = finish_reason();
    if (type.empty()) return nullptr;
    if (type == "length") return {{"type", type}, {"length", tokens()}};
    if (type == "abort") return {{"type", type}, {"message", "Aborted"}};
    const v1::SamplingParams& sampling = shape_.request.sampling();
    std::optional<int32_t> token = StopToken(SpanOf(sampling.stop_token_ids()));
    if (!token && !sampling.ignore_eos()) token = StopToken(shape_.model().spec.eos_token_ids);
    return {{"type", type}, {"matched", token ? Json(*token) : Json(stop_string())}};
  }

  const SglangShape& shape_;
  const Entries& input_;
  JsonString text_;
  JsonList ids_;
  Entries output_;
  KeptSets kept_;
  RoutedExperts routes_;
};

class SglangFormat final : public ReplyFormat {
 public:
  SglangFormat(SglangShape shape, size_t prompts)
      : shape_(std::move(shape)), inputs_(prompts, Entries(shape_)) {}

  int64_t LeastBytes(int64_t prompt_tokens, int64_t tokens) const override {
    if (shape_.stream) return 0;
    const v1::GenerateRequest& request = shape_.request;
    const int64_t scored = request.has_prompt_logprobs()
                               ? std::max<int64_t>(prompt_tokens - shape_.first_scored - 1, 0)
                               : 0;
    const int64_t entries = shape_.logprobs ? (tokens + scored) * (1 + request.top_logprobs()) : 0;
    return tokens * std::ssize("0,"sv) + entries * std::ssize(R"([0.0,0,""],)"sv) +
           (request.return_routed_experts() ? shape_.Routes().LeastBytes(prompt_tokens + tokens)
                                            : 0);
  }

  void AddScores(const Prompt& prompt, const v1::ScoreResponse& scores) override {
    Entries& input = inputs_[prompt.index];
    const std::vector<int32_t>& ids = prompt.token_ids;
    const int first = shape_.first_scored;
    if (prompt.scored == 0 && first < std::ssize(ids)) input.AddFirst(ids[first]);
    for (int row = std::max(first - prompt.scored, 0); row < scores.logprobs_size(); ++row) {
      input.Add(ids[prompt.scored + row + 1], scores, row);
    }
  }

  std::unique_ptr<Sample> NewSample(const Prompt& prompt, int index) const override {
    return std::make_unique<SglangSample>(prompt, index, shape_, inputs_[prompt.index]);
  }

  absl::Cord Reply(const JsonList& samples, const TokenCounts&) const override {
    return shape_.alone ? samples.items() : samples.text();
  }

 private:
  const SglangShape shape_;
  std::vector<Entries> inputs_;  // by prompt
};

void ReadSampling(const Fields& fields, v1::GenerateRequest& request) {
  v1::SamplingParams& sampling = *request.mutable_sampling();
  ReadSharedSampling(fields, sampling);
  // Null means until the context is full.
  if (const auto most = fields.Get<int>("max_new_tokens")) sampling.set_max_tokens(*most);
  if (!fields.Has("max_new_tokens")) sampling.set_max_tokens(128);
  sampling.set_min_tokens(fields.Get("min_new_tokens", 0));
  sampling.set_keep_stop(fields.Get("no_stop_trim", false));
  sampling.set_stop_sees_special_tokens(true);
  sampling.set_stop_before_min_tokens(true);
  if (const auto seed = fields.Get<uint64_t>("sampling_seed")) sampling.set_seed(*seed);
  if (sampling.ignore_eos()) sampling.clear_stop_token_ids();  // In SGLang it covers those too.
  if (fields.Section("custom_params").Get("return_top_p_token_ids", false)) {
    request.set_logprobs_mode(v1::LOGPROBS_MODE_PROCESSED);
  }
  fields.Only("repetition_penalty", 1);  // SGLang's spares the prompt's tokens, and ours does not.
  fields.OnlyOff({"json_schema", "regex", "ebnf", "structural_tag", "stop_regex"});
  fields.Ignore({"stream_interval"});
}

absl::Status CheckFirstScored(const Call& call, const Batch& batch, int first_scored) {
  for (const v1::GenerateRequest& prompt : batch.prompts) {
    LS_ASSIGN_OR_RETURN(const int64_t tokens, CountTokens(call, prompt));
    if (first_scored <= tokens) continue;
    return Invalid("logprob_start_len is %d, and a prompt has only %d tokens", first_scored,
                   tokens);
  }
  return absl::OkStatus();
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
  batch.stream = body.Get("stream", false);
  SglangShape shape{.call = &call,
                    .stream = batch.stream,
                    .alone = one_prompt && request.sampling().n() == 1,
                    .logprobs = body.Get("return_logprob", false),
                    .token_texts = body.Get("return_text_in_logprobs", false),
                    .first_scored = body.Get("logprob_start_len", -1)};
  const int top = body.Get("top_logprobs_num", 0);
  if (shape.logprobs) request.set_top_logprobs(top);
  if (shape.logprobs && shape.first_scored >= 0) request.set_prompt_logprobs(top);
  if (shape.logprobs && shape.token_texts && !call.info().has_tokenizer()) {
    body.Refuse("return_text_in_logprobs", "it needs a tokenizer, and this model has none");
  }
  shape.request = request;
  body.OnlyOff({"token_ids_logprob", "image_data", "video_data", "audio_data", "input_embeds",
                "lora_path", "lora_id", "custom_logit_processor", "session_params",
                "return_hidden_states", "return_bytes", "return_entropy", "background",
                "routed_experts_start_len", "return_indexer_topk"});
  body.Ignore({"model", "log_metrics", "no_logs", "priority", "extra_key", "routing_key",
               "data_parallel_rank", "routed_dp_rank", "custom_labels", "conversation_id"});

  LS_RETURN_IF_ERROR(body.status());
  if (shape.logprobs && shape.first_scored > 0) {
    LS_RETURN_IF_ERROR(CheckFirstScored(call, batch, shape.first_scored));
  }
  return RunBatch(call, batch,
                  std::make_unique<SglangFormat>(std::move(shape), batch.prompts.size()));
}

}  // namespace lockstep::http
