#include "server/http/batch.h"

#include <map>
#include <random>

#include "base/status.h"
#include "server/api/replies.h"
#include "server/api/translate.h"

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

absl::Status CheckReplySize(const Call& call, int64_t bytes) {
  const ServerOptions& options = call.api().options;
  return CheckReplyFits(bytes, int64_t{options.max_output_mb} << 20,
                        int64_t{options.max_total_output_mb} << 20);
}

// The engine sees one prompt at a time, and would call its queue full.
absl::Status CheckQueueRoom(const Call& call, const Batch& batch) {
  const EngineOptions& limits = call.api().options.engine;
  const int64_t samples = std::ssize(batch.prompts) * batch.shared.sampling().n();
  LS_RETURN_IF_ERROR(QueueBudget::CheckFits("seqs", samples, limits.max_queued_seqs));
  // Texts are tokenized twice only where a context for each prompt could pass the limit.
  if (std::ssize(batch.prompts) * call.info().max_model_len() <= limits.max_queued_tokens) {
    return absl::OkStatus();
  }
  int64_t tokens = 0;
  for (const v1::GenerateRequest& prompt : batch.prompts) {
    LS_ASSIGN_OR_RETURN(const int64_t more, CountTokens(call, prompt));
    tokens += more;
  }
  return QueueBudget::CheckFits("tokens", tokens, limits.max_queued_tokens);
}

absl::Status CheckLeastReply(const Call& call, const Batch& batch, const ReplyFormat& format) {
  const v1::SamplingParams& sampling = batch.shared.sampling();
  const int context = call.info().max_model_len();
  int64_t bytes = 0;
  for (const v1::GenerateRequest& prompt : batch.prompts) {
    // A text has at least one token, and may leave room for only one more.
    const bool text = !prompt.prompt().empty();
    const int64_t length = text ? 1 : std::min(prompt.prompt_token_ids_size(), context);
    const int64_t room = text && !sampling.has_max_tokens() ? 1 : context - length;
    const int64_t tokens = std::max<int64_t>(CertainTokens(sampling, room), 0);
    const int64_t group = sampling.n() * format.LeastBytes(length, tokens);
    bytes = batch.stream ? std::max(bytes, group) : bytes + group;
  }
  return CheckReplySize(call, bytes);
}

absl::Status CheckBatch(const Call& call, const Batch& batch, const ReplyFormat& format) {
  LS_RETURN_IF_ERROR(call.body().status());
  const v1::GenerateRequest& shared = batch.shared;
  if (batch.stream && shared.has_prompt_logprobs()) {
    return Invalid("stream: a prompt's log-probs cannot be streamed");
  }
  // A prompt that is too long is not worth the copies on its way to the engine.
  for (const v1::GenerateRequest& prompt : batch.prompts) {
    if (prompt.prompt_token_ids_size() <= call.info().max_model_len()) continue;
    LS_ASSIGN_OR_RETURN(const GenerateRequest request, FromProto(prompt, call.engine().model()));
    LS_RETURN_IF_ERROR(Validate(request, LimitsOf(call.engine().model())));
  }
  // Each prompt gets a copy of the shared fields, before the engine can refuse them.
  constexpr size_t kMaxCopiedBytes = 64 << 20;
  if (shared.SpaceUsedLong() * batch.prompts.size() > kMaxCopiedBytes) {
    return Invalid("the stop lists of all prompts pass the limit of %d bytes", kMaxCopiedBytes);
  }
  // The engine refuses a count that is out of range, by its name.
  const auto within = [](int count, int most) { return count >= 0 && count <= most; };
  if (!within(shared.sampling().n(), kMaxSamples) ||
      !within(shared.top_logprobs(), kMaxTopLogProbs) ||
      !within(shared.prompt_logprobs(), kMaxTopLogProbs)) {
    return absl::OkStatus();
  }
  LS_RETURN_IF_ERROR(CheckQueueRoom(call, batch));
  return CheckLeastReply(call, batch, format);
}

void AppendEvent(const absl::Cord& data, absl::Cord& events) {
  if (data.empty()) return;
  events.Append("data: ");
  events.Append(data);
  events.Append("\n\n");
}

// Takes in the messages of each prompt's stream. The call keeps it for as long as one of them runs.
class BatchRun : public std::enable_shared_from_this<BatchRun> {
 public:
  BatchRun(Call& call, const Batch& batch, std::unique_ptr<ReplyFormat> format)
      : call_(call),
        format_(std::move(format)),
        stream_(batch.stream),
        scores_(batch.shared.has_prompt_logprobs()),
        group_size_(batch.shared.sampling().n()),
        prompts_(batch.prompts.size()),
        running_(batch.prompts.size()) {}

  // Returns the events to send.
  absl::StatusOr<std::string> Take(int prompt_index, const v1::GenerateResponse& message) {
    Prompt& prompt = prompts_[prompt_index];
    if (const auto& ids = message.prompt_token_ids(); !ids.empty()) {
      prompt = {prompt_index, {ids.begin(), ids.end()}, message.cached_tokens()};
      counts_.prompt += ids.size();
      counts_.cached += message.cached_tokens();
      format_->AddPrompt(prompt);
    }
    if (message.has_prompt_logprobs()) TakeScores(prompt, message.prompt_logprobs());
    absl::Cord events;
    for (const v1::Completion& delta : message.completions()) {
      counts_.completion += delta.token_ids_size();
      const auto place = PlaceOf(prompt, delta.index());
      Sample& sample = *place->second.sample;
      sample.Add(delta);
      if (!stream_) {
        Measure(place->second, sample.finished() && !AwaitsScores(prompt));
        continue;
      }
      AppendEvent(sample.TakeEvent(), events);
      if (sample.finished()) samples_.erase(place);
    }
    const int64_t bytes = stream_ ? events.size() : bytes_ + format_->Reply({}, counts_).size();
    LS_RETURN_IF_ERROR(CheckReplySize(call_, bytes));
    if (!stream_) call_.Hold(bytes);
    return std::string(events);
  }

  // One prompt's stream has ended.
  absl::Status End() {
    if (--running_ > 0) return absl::OkStatus();
    if (stream_) {
      absl::Cord events;
      AppendEvent(format_->LastEvent(counts_), events);
      return call_.EndStream(std::string(events));
    }
    call_.Later(bytes_, [self = shared_from_this()] { return self->Reply(); });
    return absl::OkStatus();
  }

 private:
  struct Measured {
    std::unique_ptr<Sample> sample;
    absl::Cord final_text;  // in its place, once that cannot change
    int64_t bytes = 0;
  };
  using Samples = std::map<int, Measured>;

  Samples::iterator PlaceOf(const Prompt& prompt, int index) {
    const auto [place, is_new] = samples_.try_emplace(prompt.index * group_size_ + index);
    if (is_new) place->second.sample = format_->NewSample(prompt, place->first);
    return place;
  }

  bool AwaitsScores(const Prompt& prompt) const {
    return scores_ &&
           (prompt.scored_by.is_null() || prompt.scored + 1 < std::ssize(prompt.token_ids));
  }

  void Measure(Measured& each, bool is_final) {
    absl::Cord text = each.sample->text();
    bytes_ -= std::exchange(each.bytes, static_cast<int64_t>(text.size()));
    bytes_ += each.bytes;
    if (!is_final) return;
    // A short sample's lists and their spare room take several times as much as its text.
    constexpr size_t kShortBytes = 4000;
    each.final_text = text.size() < kShortBytes ? absl::Cord(std::string(text)) : std::move(text);
    each.sample = nullptr;
  }

  void TakeScores(Prompt& prompt, const v1::ScoreResponse& scores) {
    format_->AddScores(prompt, scores);
    prompt.scored += scores.logprobs_size();
    prompt.scored_by = {{"version", scores.weight_version()}, {"hash", scores.weight_hash()}};
    Measure(PlaceOf(prompt, 0)->second, /*is_final=*/false);
  }

  absl::Status Reply() {
    JsonList samples;
    for (; !samples_.empty(); samples_.erase(samples_.begin())) {
      const Measured& each = samples_.begin()->second;
      samples.AddText(each.sample != nullptr ? each.sample->text() : each.final_text);
    }
    absl::Cord reply = format_->Reply(std::exchange(samples, {}), counts_);
    LS_RETURN_IF_ERROR(CheckReplySize(call_, static_cast<int64_t>(reply.size())));
    std::string text(std::exchange(reply, {}));
    return call_.ReplyText(std::move(text));
  }

  Call& call_;
  const std::unique_ptr<ReplyFormat> format_;
  const bool stream_, scores_;
  const int group_size_;
  std::vector<Prompt> prompts_;
  size_t running_;  // streams
  Samples samples_;
  int64_t bytes_ = 0;  // of their texts
  TokenCounts counts_;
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
  sampling.set_trim_after_stop(true);
  sampling.set_ignore_eos(fields.Get("ignore_eos", false));
  sampling.set_keep_special_tokens(!fields.Get("skip_special_tokens", true));

  if (const Input stop = fields.Get("stop", Input()); stop.is_string()) {
    sampling.add_stop(stop.string());
  } else if (const auto stops = As<std::vector<std::string>>(stop)) {
    sampling.mutable_stop()->Add(stops->begin(), stops->end());
  } else if (!stop.is_null()) {
    fields.Refuse("stop", "expected a string or a short list of strings");
  }
  if (const auto ids = fields.Get("stop_token_ids", std::vector<int32_t>());
      ids.size() > kMaxStopTokens) {
    fields.Refuse("stop_token_ids", absl::StrCat("the limit is ", kMaxStopTokens, " tokens"));
  } else {
    sampling.mutable_stop_token_ids()->Add(ids.begin(), ids.end());
  }
  sampling.set_min_tokens_bans_eos(true);
  fields.OnlyOff({"frequency_penalty", "presence_penalty", "logit_bias"});
  fields.Ignore({"spaces_between_special_tokens"});  // Byte-level BPE adds none either way.
}

absl::StatusOr<int64_t> CountTokens(const Call& call, const v1::GenerateRequest& prompt) {
  LS_ASSIGN_OR_RETURN(const GenerateRequest request, FromProto(prompt, call.engine().model()));
  return std::ssize(request.prompt);
}

absl::Status RunBatch(Call& call, const Batch& batch, std::unique_ptr<ReplyFormat> format) {
  LS_RETURN_IF_ERROR(CheckBatch(call, batch, *format));
  // Most replies then take one message, and what waits in all streams is a small part of the limit.
  const int64_t share =
      (int64_t{call.api().options.max_output_mb} << 20) / 8 / std::ssize(batch.prompts);
  const auto message_bytes = static_cast<int32_t>(std::min<int64_t>(share, 256 << 10));
  const auto run = std::make_shared<BatchRun>(call, batch, std::move(format));
  for (int i = 0; i < std::ssize(batch.prompts); ++i) {
    v1::GenerateRequest request = batch.shared;
    request.MergeFrom(batch.prompts[i]);
    if (!batch.stream) request.set_min_message_bytes(message_bytes);
    call.Stream(std::move(request), std::bind_front(&BatchRun::Take, run, i),
                [run] { return run->End(); });
  }
  return absl::OkStatus();
}

std::string NewRequestId() {
  thread_local std::mt19937_64 random(std::random_device{}());
  return absl::StrFormat("%016x%016x", random(), random());
}

}  // namespace lockstep::http
