#include "server/http/chat/chat_reply.h"

#include "absl/strings/str_format.h"

namespace lockstep::http::chat {
namespace {

using std::operator""sv;

// What a reply says of its prompt.
struct PromptFields {
  JsonList token_ids;
  vllm::PromptLogProbs logprobs;
  Json scored_by;
  std::optional<HarmonyParser> harmony;  // as the prompt leaves it

  void WriteTokens(const ChatShape& shape, JsonObject& envelope) const {
    if (shape.token_ids) envelope.AddText("prompt_token_ids", token_ids.text());
    if (shape.prompt_text) envelope.Add("prompt_text", *shape.prompt_text);
  }
  void WriteScores(const ChatShape& shape, JsonObject& envelope) const {
    if (!shape.prompt_logprobs) return;
    envelope.AddText("prompt_logprobs", logprobs.text()).Add("prompt_logprobs_weights", scored_by);
  }
};

JsonObject Envelope(const ChatShape& shape, const JsonList& choices, const Json& usage) {
  return JsonObject()
      .Add("id", shape.request.request_id())
      .Add("object", shape.stream ? "chat.completion.chunk" : "chat.completion")
      .Add("created", shape.created)
      .Add("model", shape.call->ModelName())
      .AddText("choices", choices.text())
      .Add("usage", usage);
}

// The members of an entry in OpenAI's log-probs. `bytes` are the token's own, even where they are
// only a part of a character.
std::string TokenEntry(const ChatShape& shape, int32_t token, const std::string& text,
                       float logprob) {
  const Tokenizer* tokenizer = shape.tokenizer();
  const std::string_view own =
      tokenizer != nullptr ? tokenizer->Bytes(token, /*skip_special_tokens=*/false) : "";
  std::string bytes;
  for (const uint8_t byte : own) absl::StrAppend(&bytes, bytes.empty() ? "" : ",", int{byte});
  return absl::StrCat(R"("token":)", JsonQuoted(text), R"(,"logprob":)",
                      JsonFloat(vllm::Finite(logprob)), R"(,"bytes":[)", bytes, "]");
}

// The assistant's message, or in a stream what is new in it.
class Message {
 public:
  Message(const ChatShape& shape, const PromptFields& prompt)
      : shape_(shape), parser_(shape.syntax), harmony_(prompt.harmony) {}

  void Add(const v1::Completion& delta, const Prompt& prompt) {
    ReplyParts parts;
    const bool last = !delta.finish_reason().empty();
    if (harmony_) {
      harmony_->Push(SpanOf(delta.token_ids()), delta.text(), last, parts);
    } else {
      parser_.Push(delta.text(), last, parts);
    }
    content_.Append(parts.content);
    if (shape_.include_reasoning && !parts.reasoning.empty()) {
      (reasoning_ ? *reasoning_ : reasoning_.emplace()).Append(parts.reasoning);
    }
    for (const ToolCall& call : parts.tool_calls) {
      if (calls_ > 0 && !shape_.parallel_tool_calls) break;
      // Some templates show the id to the model, so a run repeats only if its ids do.
      Json entry = {
          {"id", absl::StrFormat("call_%016x%x_%d", delta.seed(), prompt.token_ids.size(), calls_)},
          {"type", "function"},
          {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
      if (shape_.stream) entry["index"] = calls_;
      tool_calls_.Add(entry.dump());
      ++calls_;
    }
  }

  // Content is never null, which Miles would refuse.
  absl::Cord text() const {
    JsonObject message;
    if (!shape_.stream) message.Add("role", "assistant");
    message.AddText("content", content_.text());
    if (reasoning_) {  // vLLM's name, and SGLang's
      const absl::Cord reasoning = reasoning_->text();
      message.AddText("reasoning", reasoning).AddText("reasoning_content", reasoning);
    } else if (!shape_.stream) {
      message.Add("reasoning", nullptr).Add("reasoning_content", nullptr);
    }
    if (!tool_calls_.empty()) message.AddText("tool_calls", tool_calls_.text());
    return message.text();
  }

  void Clear() {
    content_ = {};
    reasoning_.reset();
    tool_calls_ = {};
  }

  bool has_called() const { return calls_ > 0; }

 private:
  const ChatShape& shape_;
  ReplyParser parser_;
  std::optional<HarmonyParser> harmony_;
  JsonString content_;
  std::optional<JsonString> reasoning_;
  JsonList tool_calls_;
  int calls_ = 0;
};

class ChatChoice final : public vllm::Choice {
 public:
  ChatChoice(const Prompt& prompt, int index, const ChatShape& shape, const PromptFields& fields)
      : Choice(prompt, index, shape),
        shape_(shape),
        prompt_fields_(fields),
        message_(shape, fields),
        speller_(shape.Speller()) {
    if (shape.meta_info) meta_info_.emplace(*shape.meta_info, *this);
  }

  absl::Cord text() const override {
    // A call that was cut short must show as "length".
    const bool called = finish_reason() == "stop" && message_.has_called();
    JsonObject choice = Begin(called ? "tool_calls" : finish_reason());
    choice.AddText(shape_.stream ? "delta" : "message", message_.text())
        .AddText("logprobs", shape_.logprobs
                                 ? JsonObject().AddText("content", logprobs_.text()).text()
                                 : absl::Cord());
    if (shape_.token_ids) choice.AddText("token_ids", token_ids());
    if (shape_.prompt_ids_in_choices && first_) {
      choice.AddText("prompt_token_ids", prompt_fields_.token_ids.text());
    }
    if (!shape_.request.omit_kept_token_ids()) choice.AddText("sampling_mask", masks());
    if (shape_.request.return_routed_experts()) choice.AddText("routed_experts", routes());
    if (meta_info_) choice.AddText("meta_info", meta_info_->text());
    return choice.text();
  }

  absl::Cord TakeEvent() override {
    JsonList choices;
    choices.AddText(text());
    JsonObject chunk = Envelope(shape_, choices, EventUsage());
    if (std::exchange(first_, false) && index() == 0) prompt_fields_.WriteScores(shape_, chunk);
    ClearLists();
    message_.Clear();
    logprobs_ = {};
    return chunk.text();
  }

 private:
  void AddToLists(const v1::Completion& delta) override {
    Choice::AddToLists(delta);
    message_.Add(delta, prompt());
    if (meta_info_) meta_info_->Add(delta);
    for (int i = 0; shape_.logprobs && i < delta.token_ids_size(); ++i) {
      JsonList top;
      for (const auto& [other, logprob] : vllm::Top(delta, i, shape_.request.top_logprobs())) {
        top.Add("{", TokenEntry(shape_, other, speller_.Peek(other), logprob), "}");
      }
      const int32_t token = delta.token_ids(i);
      logprobs_.Add("{", TokenEntry(shape_, token, speller_.Push(token), delta.logprobs(i)),
                    R"(,"top_logprobs":)", std::string(top.text()), "}");
    }
  }

  const ChatShape& shape_;
  const PromptFields& prompt_fields_;
  Message message_;
  TokenSpeller speller_;
  JsonList logprobs_;
  std::optional<sglang::MetaInfo> meta_info_;
  bool first_ = true;  // No chunk has been taken.
};

class ChatFormat final : public ReplyFormat {
 public:
  explicit ChatFormat(ChatShape shape) : shape_(std::move(shape)) {}

  int64_t LeastBytes(int64_t prompt_tokens, int64_t tokens) const override {
    const int64_t id_bytes = std::ssize("0,"sv);
    const int64_t repeated = shape_.prompt_ids_in_choices ? prompt_tokens * id_bytes : 0;
    if (shape_.stream) return repeated;
    const v1::GenerateRequest& request = shape_.request;
    const int64_t entries = shape_.logprobs ? tokens * (1 + request.top_logprobs()) : 0;
    return repeated + (shape_.token_ids ? tokens * id_bytes : 0) +
           entries * std::ssize(R"({"token":"","logprob":0.0,"bytes":[]})"sv) +
           vllm::PromptLogProbs::LeastBytes(shape_, prompt_tokens) / request.sampling().n() +
           (request.return_routed_experts() ? shape_.Routes().LeastBytes(prompt_tokens + tokens)
                                            : 0) +
           (shape_.meta_info ? shape_.meta_info->LeastBytes(prompt_tokens, tokens) : 0);
  }

  void AddPrompt(const Prompt& prompt) override {
    if (shape_.harmony) prompt_.harmony.emplace(*shape_.harmony, prompt.token_ids);
    if (!shape_.token_ids && !shape_.prompt_ids_in_choices) return;
    for (const int32_t token : prompt.token_ids) prompt_.token_ids.Add(token);
  }

  void AddScores(const Prompt& prompt, const v1::ScoreResponse& scores) override {
    prompt_.logprobs.Add(shape_, prompt, scores);
    prompt_.scored_by = {{"version", scores.weight_version()}, {"hash", scores.weight_hash()}};
  }

  std::unique_ptr<Sample> NewSample(const Prompt& prompt, int index) const override {
    return std::make_unique<ChatChoice>(prompt, index, shape_, prompt_);
  }

  absl::Cord Reply(const JsonList& samples, const TokenCounts& counts) const override {
    JsonObject reply = Envelope(shape_, samples, vllm::Usage(counts));
    prompt_.WriteTokens(shape_, reply);
    prompt_.WriteScores(shape_, reply);
    return reply.text();
  }

  // OpenAI's client needs the choices to begin in order, and counts the log-probs of a choice's
  // first chunk twice.
  std::vector<absl::Cord> OpeningEvents() const override {
    std::vector<absl::Cord> chunks;
    for (int index = 0; index < shape_.request.sampling().n(); ++index) {
      JsonList choices;
      choices.Add(R"({"index":)", index, R"(,"delta":{"role":"assistant","content":""},)",
                  R"("logprobs":null,"finish_reason":null})");
      JsonObject chunk = Envelope(shape_, choices, nullptr);
      if (index == 0) prompt_.WriteTokens(shape_, chunk);
      chunks.push_back(chunk.text());
    }
    return chunks;
  }

  absl::Cord LastEvent(const TokenCounts& counts) const override {
    return shape_.streams_usage ? Envelope(shape_, {}, vllm::Usage(counts)).text() : absl::Cord();
  }

 private:
  const ChatShape shape_;
  PromptFields prompt_;
};

}  // namespace

std::unique_ptr<ReplyFormat> NewChatFormat(ChatShape shape) {
  return std::make_unique<ChatFormat>(std::move(shape));
}

}  // namespace lockstep::http::chat
