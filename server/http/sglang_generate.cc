// SGLang's /generate.

#include "base/status.h"
#include "server/http/context.h"
#include "server/http/routes.h"
#include "server/http/sglang_meta_info.h"
#include "server/http/shared_fields.h"

namespace lockstep::http {
namespace sglang {
namespace {

using std::operator""sv;

constexpr int kDefaultTokens = 128;

// What is the same for all samples of a reply.
struct Layout {
  bool stream = false;
  bool alone = false;  // The reply is one sample, and no list of them.
  bool has_text = false;
  bool prompt_ids = false;
};

// What each of a prompt's samples repeats.
struct Repeated {
  Entries logprobs;
  JsonList token_ids;
};

class GenerateSample final : public Sample {
 public:
  GenerateSample(const Prompt& prompt, int index, Layout layout, const Shape& shape,
                 const Repeated& repeated)
      : Sample(prompt, index),
        layout_(layout),
        repeated_(repeated),
        meta_(shape, *this, &repeated.logprobs) {}

  absl::Cord text() const override {
    JsonObject object;
    if (layout_.has_text) object.AddText("text", text_.text());
    object.AddText("output_ids", ids_.text())
        .AddText("meta_info", meta_.text(/*with_routes=*/finished() || !layout_.stream));
    if (layout_.prompt_ids) object.AddText("prompt_token_ids", repeated_.token_ids.text());
    if (layout_.stream && !layout_.alone) object.Add("index", index());
    return object.text();
  }

  // Each event holds the whole sample so far. A long prompt's routes arrive before any token.
  absl::Cord TakeEvent() override { return tokens() > 0 || finished() ? text() : absl::Cord(); }

 private:
  void AddToLists(const v1::Completion& delta) override {
    text_.Append(delta.text());
    for (const int32_t token : delta.token_ids()) ids_.Add(token);
    meta_.Add(delta);
  }

  const Layout layout_;
  const Repeated& repeated_;
  JsonString text_;
  JsonList ids_;
  MetaInfo meta_;
};

// It asks for no more than any of them does.
Shape Leanest(const std::vector<Shape>& shapes) {
  Shape least = shapes.front();
  for (const Shape& shape : shapes) {
    least.logprobs &= shape.logprobs;
    least.top_logprobs = std::min(least.top_logprobs, shape.top_logprobs);
    const auto [early, late] = std::minmax({least.first_scored, shape.first_scored});
    least.first_scored = early < 0 ? -1 : late;
  }
  return least;
}

class GenerateFormat final : public ReplyFormat {
 public:
  GenerateFormat(Layout layout, std::vector<Shape> shapes)
      : layout_(layout), shapes_(std::move(shapes)), leanest_(Leanest(shapes_)) {
    for (const Shape& shape : shapes_) repeated_.push_back({Entries(shape), {}});
  }

  int64_t LeastBytes(int64_t prompt_tokens, int64_t tokens) const override {
    if (layout_.stream) return 0;
    return (tokens + (layout_.prompt_ids ? prompt_tokens : 0)) * std::ssize("0,"sv) +
           leanest_.LeastBytes(prompt_tokens, tokens);
  }

  void AddPrompt(const Prompt& prompt) override {
    if (!layout_.prompt_ids) return;
    for (const int32_t token : prompt.token_ids) repeated_[prompt.index].token_ids.Add(token);
  }

  void AddScores(const Prompt& prompt, const v1::ScoreResponse& scores) override {
    repeated_[prompt.index].logprobs.Add(prompt, scores);
  }

  std::unique_ptr<Sample> NewSample(const Prompt& prompt, int index) const override {
    return std::make_unique<GenerateSample>(prompt, index, layout_, shapes_[prompt.index],
                                            repeated_[prompt.index]);
  }

  absl::Cord Reply(const JsonList& samples, const TokenCounts&) const override {
    return layout_.alone ? samples.items() : samples.text();
  }

 private:
  const Layout layout_;
  const std::vector<Shape> shapes_;  // by prompt
  const Shape leanest_;
  std::vector<Repeated> repeated_;  // by prompt
};

// Returns whether it gives a limit on the tokens. Null means until the context is full.
bool ReadSampling(const Fields& fields, v1::GenerateRequest& request) {
  v1::SamplingParams& sampling = *request.mutable_sampling();
  ReadSharedSampling(fields, sampling);
  const std::optional<int> most = fields.Get<int32_t>("max_new_tokens");
  if (most || !fields.Has("max_new_tokens")) sampling.set_max_tokens(most.value_or(kDefaultTokens));
  sampling.set_min_tokens(fields.Get("min_new_tokens", 0));
  sampling.set_keep_stop(fields.Get("no_stop_trim", false));
  if (const auto seed = fields.Get<uint64_t>("sampling_seed")) sampling.set_seed(*seed);
  FollowConventions(fields, request);
  fields.Only("beam_width", 1);
  fields.OnlyOff({"json_schema", "regex", "ebnf", "ebnf_full_assistant", "structural_tag",
                  "stop_regex", "watermark", "is_normalized"});
  fields.Ignore({"stop_str_max_len", "stop_regex_max_len"});  // SGLang overwrites them.
  return most.has_value();
}

// One object for all prompts, or a list with one for each.
void ReadSamplings(Call& call, Batch& batch, std::vector<Shape>& shapes) {
  const std::vector<Fields> sections = call.body().Sections("sampling_params", shapes.size());
  const bool shared = sections.size() == 1;
  std::vector<bool> limit_given;
  for (size_t i = 0; i < sections.size(); ++i) {
    v1::GenerateRequest& request = shared ? batch.shared : batch.prompts[i];
    limit_given.push_back(ReadSampling(sections[i], request));
    shapes[i].sampling = std::make_shared<v1::SamplingParams>(request.sampling());
    if (request.sampling().n() != shapes[0].sampling->n()) {
      sections[i].Refuse("n", "it must be the same for all prompts");
    }
  }
  for (size_t i = sections.size(); i < shapes.size(); ++i) shapes[i].sampling = shapes[0].sampling;
  batch.shared.mutable_sampling()->set_n(shapes[0].sampling->n());
  batch.checks.emplace_back([=, &call](int index, const v1::GenerateRequest& request) {
    return CheckRoomAsSglang(call, request, limit_given[shared ? 0 : index]);
  });
  call.names().Rename("sampling.", "sampling_params.");
  call.names().Rename("sampling.max_tokens", "sampling_params.max_new_tokens");
  call.names().Rename("sampling.min_tokens", "sampling_params.min_new_tokens");
}

void ReadIds(Call& call, Batch& batch, std::vector<Shape>& shapes) {
  const Fields& body = call.body();
  const std::vector<std::string> ids = body.Each("rid", shapes.size(), NewRequestId());
  if (std::ranges::any_of(ids, [](const auto& id) { return id.size() > kMaxRequestIdBytes; })) {
    return body.Refuse("rid", absl::StrCat("the limit is ", kMaxRequestIdBytes, " bytes"));
  }
  for (size_t i = 0; i < shapes.size(); ++i) {
    shapes[i].id = ids[i % ids.size()];
    batch.prompts[i].set_request_id(shapes[i].id);
  }
}

void ReadLogProbs(Call& call, Batch& batch, std::vector<Shape>& shapes) {
  constexpr const char* kStart = "logprob_start_len";
  const Fields& body = call.body();
  const std::vector<bool> wanted = body.Each("return_logprob", shapes.size(), false);
  const std::vector<int32_t> tops = body.Each("top_logprobs_num", shapes.size(), 0);
  const std::vector<int32_t> starts = body.Each(kStart, shapes.size(), -1);
  const bool texts = body.Get("return_text_in_logprobs", false);
  std::vector<int> first_scored(shapes.size(), -1);
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (!wanted[i % wanted.size()]) continue;
    Shape& shape = shapes[i];
    shape.logprobs = true;
    shape.token_texts = texts;
    shape.top_logprobs = tops[i % tops.size()];
    shape.first_scored = first_scored[i] = starts[i % starts.size()];
    batch.prompts[i].set_top_logprobs(shape.top_logprobs);
    if (shape.first_scored >= 0) batch.prompts[i].set_prompt_logprobs(shape.top_logprobs);
    if (shape.first_scored < -1) body.Refuse(kStart, "expected -1 (off) or more");
    if (texts && !call.info().has_tokenizer()) {
      body.Refuse("return_text_in_logprobs", "it needs a tokenizer, and this model has none");
    }
  }
  batch.checks.emplace_back([first_scored](int index, const v1::GenerateRequest& request) {
    return CheckPosition(kStart, first_scored[index], request);
  });
  call.names().Rename("top_logprobs", "top_logprobs_num");
}

void PassOverTheRest(const Fields& body) {
  body.OnlyOff({"image_data", "video_data", "audio_data", "use_audio_in_video", "input_embeds",
                "lora_path", "lora_id", "custom_logit_processor", "session_params", "background",
                "require_reasoning", "watermark"});
  body.OnlyOff({"token_ids_logprob", "return_hidden_states", "return_bytes", "return_entropy",
                "return_indexer_topk", "return_sampling_mask", "return_flat_raw_sampling_mask",
                "return_flat_raw_sampling_mask_b64", "return_flat_raw_top_logprobs",
                "return_flat_raw_output_top_logprobs", "return_flat_raw_top_logprobs_b64"});
  // These steer routing, scheduling, caching and logging.
  body.Ignore({"model", "routing_key", "data_parallel_rank", "routed_dp_rank", "conversation_id",
               "session_id", "priority", "extra_key", "cache_salt", "kv_hints", "log_metrics",
               "no_logs", "custom_labels", "external_trace_header", "received_time"});
}

}  // namespace
}  // namespace sglang

absl::Status SglangGenerate(Call& call) {
  const Fields& body = call.body();
  Batch batch;
  const bool text = body.Get<Input>("text").has_value();
  if (text == body.Get<Input>("input_ids").has_value()) {
    body.Refuse("text", "give either it or input_ids");
  }
  const bool one_prompt = ReadPrompts(call, text ? "text" : "input_ids", batch);
  if (batch.prompts.empty()) return body.status();

  sglang::Shape common{.model = &call.engine().model()};
  sglang::ReadRoutes(call, batch, common);
  std::vector<sglang::Shape> shapes(batch.prompts.size(), common);
  sglang::ReadSamplings(call, batch, shapes);
  sglang::ReadIds(call, batch, shapes);
  sglang::ReadLogProbs(call, batch, shapes);
  sglang::PassOverTheRest(body);
  batch.stream = body.Get("stream", false);
  const sglang::Layout layout{.stream = batch.stream,
                              .alone = one_prompt && batch.shared.sampling().n() == 1,
                              .has_text = call.info().has_tokenizer(),
                              .prompt_ids = body.Get("return_prompt_token_ids", false)};
  return RunBatch(call, batch, std::make_unique<sglang::GenerateFormat>(layout, std::move(shapes)));
}

}  // namespace lockstep::http
