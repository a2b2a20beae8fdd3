#include "server/api/replies.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/status.h"
#include "server/api/translate.h"

namespace lockstep {
namespace {

constexpr int64_t kValueBytes = 4;
constexpr int64_t kHashBytes = 8;

// Rows `first` to `first + count` of a table that has `rows`.
template <typename T>
std::vector<T> RowsOf(const std::vector<T>& table, int64_t rows, int64_t first, int64_t count) {
  const int64_t width = std::ssize(table) / rows;
  return {table.begin() + first * width, table.begin() + std::min(first + count, rows) * width};
}

int64_t ValuesOf(const Scores& scores) {
  return std::ssize(scores.logprobs) + std::ssize(scores.top_token_ids) +
         std::ssize(scores.top_logprobs) + std::ssize(scores.ranks) + std::ssize(scores.logits);
}

template <typename Message>
void SortByIndex(google::protobuf::RepeatedPtrField<Message>& messages) {
  std::sort(messages.pointer_begin(), messages.pointer_end(),
            [](const Message* a, const Message* b) { return a->index() < b->index(); });
}

}  // namespace

int64_t BytesOf(const Delta& delta) {
  const size_t values = delta.token_ids.size() + delta.logprobs.size() +
                        delta.top_token_ids.size() + delta.top_logprobs.size() +
                        delta.kept_token_ids.size() + delta.kept_counts.size() +
                        delta.routes.size() + (delta.scores ? ValuesOf(*delta.scores) : 0);
  size_t bytes = kValueBytes * values + delta.text.size();
  for (const TracedValue& value : delta.trace) {
    bytes += value.name.size() + kHashBytes * value.hashes.size();
  }
  return static_cast<int64_t>(bytes);
}

int64_t CertainTokens(const v1::SamplingParams& sampling, int64_t room) {
  const int64_t most =
      std::min<int64_t>(sampling.has_max_tokens() ? sampling.max_tokens() : room, room);
  if (sampling.ignore_eos() && sampling.stop().empty() && sampling.stop_token_ids().empty()) {
    return most;
  }
  const bool heeds_minimum = sampling.stop().empty() || !sampling.stop_before_min_tokens();
  return std::min(most, int64_t{heeds_minimum ? sampling.min_tokens() : 0} + 1);
}

LeastOutput LeastOutputOf(const GenerateRequest& request, int64_t certain_tokens,
                          const ModelSpec& spec) {
  const int64_t rows = std::ssize(request.prompt) - 1;
  const int64_t routes = request.return_routes ? spec.routes().per_token() : 0;
  const int64_t scores = request.prompt_logprobs ? rows * (2 + 2 * *request.prompt_logprobs) : 0;
  const int64_t prompt_routes = request.output.empty() ? rows * routes : 0;
  const int64_t tokens = std::max<int64_t>(certain_tokens - std::ssize(request.output), 0);
  const int64_t sample = prompt_routes + tokens * (2 + 2 * request.top_logprobs + routes);
  return {.first_delta = kValueBytes * (scores + prompt_routes),
          .whole = kValueBytes * (scores + request.sampling.n * sample)};
}

int64_t OutputOf(const ScoreRequest& request, const ModelSpec& spec) {
  int64_t row = 1;
  if (request.top_logprobs > 0) row += 2 * request.top_logprobs + 1;
  if (request.return_routes) row += spec.routes().per_token();
  if (request.return_logits) row += spec.vocab_size;
  return kValueBytes * row * (std::ssize(request.token_ids) - 1);
}

int64_t OutputOf(const TraceRequest& request, const ModelSpec& spec) {
  constexpr int kLeastValues = 10;  // of a layer: a norm, a result and a residual twice, and 4 more
  const int64_t positions = std::ssize(request.token_ids) - request.first_position;
  return kHashBytes * kLeastValues * spec.num_layers() * positions;
}

absl::Status CheckReplyFits(int64_t bytes, int64_t max_output_bytes,
                            int64_t max_total_output_bytes) {
  const int64_t limit = std::min(max_output_bytes, max_total_output_bytes);
  if (bytes <= limit) return absl::OkStatus();
  return Invalid("the reply needs at least %d bytes, and %s is %d; ask for less in one call", bytes,
                 limit == max_output_bytes ? "--max-output-mb" : "--max-total-output-mb",
                 limit >> 20);
}

void InPieces(Delta delta, int64_t bytes, const ModelSpec& spec,
              const std::function<void(const Delta&)>& take) {
  const auto run_of = [&](int64_t values, int64_t rows) {
    return std::max<int64_t>(bytes / kValueBytes * rows / values, 1);
  };
  Delta piece{.index = delta.index, .seed = delta.seed, .cached_tokens = delta.cached_tokens};
  if (delta.scores && !delta.scores->logprobs.empty()) {
    const Scores scores = *std::move(delta.scores);
    delta.scores.reset();
    const int64_t rows = std::ssize(scores.logprobs), run = run_of(ValuesOf(scores), rows);
    piece.weights = delta.weights;
    for (int64_t first = 0; first < rows; first += run) {
      piece.scores = {.logprobs = RowsOf(scores.logprobs, rows, first, run),
                      .top_token_ids = RowsOf(scores.top_token_ids, rows, first, run),
                      .top_logprobs = RowsOf(scores.top_logprobs, rows, first, run),
                      .ranks = RowsOf(scores.ranks, rows, first, run)};
      take(piece);
    }
    piece.scores.reset();
    piece.weights = nullptr;
  }
  if (const std::vector<int32_t> routes = std::exchange(delta.routes, {}); !routes.empty()) {
    const int64_t rows = std::ssize(routes) / spec.routes().per_token();
    const int64_t run = run_of(std::ssize(routes), rows);
    for (int64_t first = 0; first < rows; first += run) {
      piece.routes = RowsOf(routes, rows, first, run);
      take(piece);
    }
  }
  take(delta);
}

void ReplyBuilder::Add(const Delta& delta, std::vector<int32_t>& prompt) {
  if (!prompt.empty()) {
    reply_.mutable_prompt_token_ids()->Add(prompt.begin(), prompt.end());
    reply_.set_cached_tokens(delta.cached_tokens);
    prompt = std::vector<int32_t>();
  }
  bytes_ += BytesOf(delta);
  if (delta.scores) {
    Append(*delta.scores, *delta.weights, *reply_.mutable_prompt_logprobs());
    // A piece of the prompt's log-probs holds no news of its sample.
    if (delta.token_ids.empty() && delta.finish_reason == FinishReason::kNone) return;
  }
  const auto [place, is_new] = places_.try_emplace(delta.index, reply_.completions_size());
  Append(delta, is_new ? *reply_.add_completions() : *reply_.mutable_completions(place->second));
  if (delta.draft_tokens > 0 || delta.draft_accepted) CountDrafts(delta);
}

void ReplyBuilder::CountDrafts(const Delta& delta) {
  const auto [place, is_new] = count_places_.try_emplace(delta.index, reply_.draft_counts_size());
  v1::DraftCounts& counts =
      is_new ? *reply_.add_draft_counts() : *reply_.mutable_draft_counts(place->second);
  counts.set_index(delta.index);
  counts.set_drafts(counts.drafts() + (delta.draft_tokens > 0 ? 1 : 0));
  counts.set_draft_tokens(counts.draft_tokens() + delta.draft_tokens);
  counts.set_accepted_tokens(counts.accepted_tokens() + (delta.draft_accepted ? 1 : 0));
}

int64_t ReplyBuilder::Pack() {
  packed_ = std::exchange(reply_, {}).SerializeAsString();
  return std::exchange(bytes_, std::ssize(packed_)) - std::ssize(packed_);
}

v1::GenerateResponse& ReplyBuilder::Finish() {
  if (!packed_.empty()) LS_CHECK(reply_.ParseFromString(std::exchange(packed_, {})));
  SortByIndex(*reply_.mutable_completions());
  SortByIndex(*reply_.mutable_draft_counts());
  return reply_;
}

void ReplyBuilder::Clear() {
  reply_.Clear();
  places_.clear();
  count_places_.clear();
  bytes_ = 0;
}

}  // namespace lockstep
