#include "server/http/batch.h"

#include <map>
#include <random>
#include <set>

#include "base/status.h"
#include "server/api/replies.h"
#include "server/api/translate.h"
#include "server/http/context.h"

namespace lockstep::http {
namespace {

absl::Status CheckReplySize(const Call& call, int64_t bytes) {
  const ServerOptions& options = call.api().options;
  return CheckReplyFits(bytes, int64_t{options.max_output_mb} << 20,
                        int64_t{options.max_total_output_mb} << 20);
}

// Makes each prompt a whole and valid request, so that none starts if another is wrong.
absl::Status CompletePrompts(const Call& call, Batch& batch) {
  constexpr size_t kMaxCopiedBytes = 64 << 20;
  if (batch.shared.SpaceUsedLong() * batch.prompts.size() > kMaxCopiedBytes) {
    return Invalid("the stop lists and biases of all prompts pass the limit of %d bytes",
                   kMaxCopiedBytes);
  }
  const ModelInfo& model = call.engine().model();
  for (int index = 0; v1::GenerateRequest & request : batch.prompts) {
    request.MergeFrom(batch.shared);
    LS_RETURN_IF_ERROR(FitToContext(call, batch, index++, request));
    LS_ASSIGN_OR_RETURN(const GenerateRequest translated, FromProto(request, model));
    LS_RETURN_IF_ERROR(Validate(translated, LimitsOf(model)));
  }
  return absl::OkStatus();
}

// The engine sees one prompt at a time, and would call its queue full.
absl::Status CheckQueueRoom(const Call& call, const Batch& batch) {
  const EngineOptions& limits = call.api().options.engine;
  const int64_t samples = std::ssize(batch.prompts) * batch.shared.sampling().n();
  LS_RETURN_IF_ERROR(QueueBudget::CheckFits("seqs", samples, limits.max_queued_seqs));
  int64_t tokens = 0;
  for (const v1::GenerateRequest& each : batch.prompts) tokens += each.prompt_token_ids_size();
  return QueueBudget::CheckFits("tokens", tokens, limits.max_queued_tokens);
}

absl::Status CheckLeastReply(const Call& call, const Batch& batch, const ReplyFormat& format) {
  int64_t bytes = 0;
  for (const v1::GenerateRequest& request : batch.prompts) {
    const int64_t length = request.prompt_token_ids_size();
    const int64_t tokens = CertainTokens(request.sampling(), call.info().max_model_len() - length);
    const int64_t group = request.sampling().n() * format.LeastBytes(length, tokens);
    bytes = batch.stream ? std::max(bytes, group) : bytes + group;
  }
  return CheckReplySize(call, bytes);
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
        group_size_(batch.shared.sampling().n()),
        running_(batch.prompts.size()) {
    for (const v1::GenerateRequest& request : batch.prompts) {
      groups_.push_back({.awaits_scores = request.has_prompt_logprobs()});
    }
  }

  // Returns the events to send.
  absl::StatusOr<std::string> Take(int prompt_index, const v1::GenerateResponse& message) {
    Group& group = groups_[prompt_index];
    Prompt& prompt = group.prompt;
    absl::Cord events;
    if (const auto& ids = message.prompt_token_ids(); !ids.empty()) {
      prompt = {prompt_index, {ids.begin(), ids.end()}, message.cached_tokens()};
      counts_.prompt += ids.size();
      counts_.cached += message.cached_tokens();
      format_->AddPrompt(prompt);
      if (stream_) {
        for (const absl::Cord& event : format_->OpeningEvents()) AppendEvent(event, events);
      }
    }
    if (message.has_prompt_logprobs()) TakeScores(prompt, message.prompt_logprobs());
    auto drafts = message.draft_counts().begin();  // in the order of the completions
    for (const v1::Completion& delta : message.completions()) {
      counts_.completion += delta.token_ids_size();
      const auto place = PlaceOf(prompt, delta.index());
      Sample& sample = *place->second.sample;
      sample.Add(delta);
      if (drafts != message.draft_counts().end() && drafts->index() == delta.index()) {
        sample.Add(*drafts++);
      }
      if (delta.index() == 0 && (sample.tokens() > 0 || sample.finished())) {
        group.awaits_scores = false;
      }
      if (stream_) {
        group.with_news.insert(place->first);
      } else {
        Measure(place->second, sample.finished() && !group.awaits_scores);
      }
    }
    if (!group.awaits_scores) events.Append(TakeEvents(group));
    const int64_t held = bytes_ + (stream_ ? 0 : format_->Reply({}, counts_).size());
    LS_RETURN_IF_ERROR(CheckReplySize(call_, held + events.size()));
    call_.Hold(held);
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
  // A prompt and its samples.
  struct Group {
    Prompt prompt;
    // The prompt's log-probs are whole by the first token of sample 0. Other samples may be
    // earlier.
    bool awaits_scores = false;
    std::set<int> with_news;  // the samples that owe a stream an event
  };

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

  absl::Cord TakeEvents(Group& group) {
    absl::Cord events;
    for (const int index : std::exchange(group.with_news, {})) {
      Measured& each = samples_.at(index);
      AppendEvent(each.sample->TakeEvent(), events);
      bytes_ -= std::exchange(each.bytes, 0);
      if (each.sample->finished()) samples_.erase(index);
    }
    return events;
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
  const bool stream_;
  const int group_size_;
  std::vector<Group> groups_;
  size_t running_;  // streams
  Samples samples_;
  int64_t bytes_ = 0;  // of their texts
  TokenCounts counts_;
};

}  // namespace

absl::Status RunBatch(Call& call, Batch& batch, std::unique_ptr<ReplyFormat> format) {
  LS_RETURN_IF_ERROR(call.body().status());
  LS_RETURN_IF_ERROR(CompletePrompts(call, batch));
  LS_RETURN_IF_ERROR(CheckQueueRoom(call, batch));
  LS_RETURN_IF_ERROR(CheckLeastReply(call, batch, *format));
  // Most replies then take one message, and what waits in all streams is a small part of the limit.
  const int64_t share =
      (int64_t{call.api().options.max_output_mb} << 20) / 8 / std::ssize(batch.prompts);
  const auto message_bytes = static_cast<int32_t>(std::min<int64_t>(share, 256 << 10));
  const auto run = std::make_shared<BatchRun>(call, batch, std::move(format));
  for (int i = 0; i < std::ssize(batch.prompts); ++i) {
    v1::GenerateRequest& request = batch.prompts[i];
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
