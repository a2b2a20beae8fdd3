#include "server/http/sglang_meta_info.h"

#include <cmath>

#include "runtime/spec/temperature.h"
#include "server/http/context.h"

namespace lockstep::http::sglang {
namespace {

using std::operator""sv;

int FirstRoute(const Shape& shape, int64_t prompt_tokens) {
  return shape.first_route < 0 ? static_cast<int>(prompt_tokens) - 1 : shape.first_route;
}

RoutedExperts Routes(const Shape& shape, int first_row) {
  return {shape.model->spec, RoutedExperts::Encoding::kInt32, first_row};
}

// Clients divide the tokens by spec_verify_ct for the tokens of a step, so it counts the steps
// without drafts too. Each step ends with a token that is no accepted draft, unless the sample
// does.
void WriteSpeculation(const Sample& sample, JsonObject& meta) {
  meta.Add("spec_draft_token_num", sample.draft_tokens())
      .Add("spec_accept_token_num", sample.accepted_tokens())
      .Add("spec_verify_ct", sample.tokens() - sample.accepted_tokens());
}

}  // namespace

int64_t Shape::LeastBytes(int64_t prompt_tokens, int64_t tokens) const {
  const int64_t scored =
      first_scored >= 0 ? std::max<int64_t>(prompt_tokens - first_scored - 1, 0) : 0;
  const int64_t entries = logprobs ? (tokens + scored) * (1 + top_logprobs) : 0;
  return entries * std::ssize(R"([0.0,0,""],)"sv) +
         (routes
              ? Routes(*this, FirstRoute(*this, prompt_tokens)).LeastBytes(prompt_tokens + tokens)
              : 0);
}

void FollowConventions(const Fields& fields, v1::GenerateRequest& request) {
  v1::SamplingParams& sampling = *request.mutable_sampling();
  sampling.set_repetition_ignores_prompt(true);
  sampling.set_stop_sees_special_tokens(true);
  sampling.set_stop_before_min_tokens(true);
  if (sampling.ignore_eos()) sampling.clear_stop_token_ids();  // In SGLang it covers those too.
  if (fields.Section("custom_params").Get("return_top_p_token_ids", false)) {
    request.set_logprobs_mode(v1::LOGPROBS_MODE_PROCESSED);
  }
}

void ReadRoutes(const Call& call, Batch& batch, Shape& shape) {
  constexpr const char* kStart = "routed_experts_start_len";
  shape.routes = call.body().Get("return_routed_experts", false);
  shape.first_route = call.body().Get(kStart, 0);
  if (!shape.routes) return;
  batch.shared.set_return_routed_experts(true);
  if (shape.first_route < -1) call.body().Refuse(kStart, "expected -1 or more");
  batch.checks.emplace_back([first = shape.first_route](int, const v1::GenerateRequest& request) {
    return CheckPosition(kStart, first, request);
  });
}

void Entries::Add(const v1::Completion& delta) {
  for (int i = 0; i < delta.token_ids_size(); ++i) AddRow(delta.token_ids(i), delta, i);
}

void Entries::Add(const Prompt& prompt, const v1::ScoreResponse& scores) {
  const std::vector<int32_t>& ids = prompt.token_ids;
  const int first = shape_.first_scored;
  if (first < 0) return;
  // The first entry has no log-prob, wherever it stands in the prompt.
  if (prompt.scored == 0 && first < std::ssize(ids)) {
    own_.Add(Entry(NAN, ids[first]));
    top_.Add("null");
  }
  for (int row = std::max(first - prompt.scored, 0); row < scores.logprobs_size(); ++row) {
    AddRow(ids[prompt.scored + row + 1], scores, row);
  }
}

void Entries::Write(const char* own_key, const char* top_key, JsonObject& meta) const {
  meta.AddText(own_key, own_.text());
  if (shape_.top_logprobs > 0 && !top_.empty()) meta.AddText(top_key, top_.text());
}

template <typename Message>
void Entries::AddRow(int32_t token, const Message& from, int row) {
  own_.Add(Entry(from.logprobs(row), token));
  if (shape_.top_logprobs == 0) return;
  const int first = row * (from.top_logprobs_size() / from.logprobs_size());
  JsonList likeliest;
  for (int i = first; i < first + shape_.top_logprobs; ++i) {
    likeliest.Add(Entry(from.top_logprobs(i), from.top_token_ids(i)));
  }
  top_.Add(std::string(likeliest.text()));
}

std::string Entries::Entry(float logprob, int32_t token) const {
  const std::string text =
      shape_.token_texts ? JsonQuoted(shape_.model->tokenizer->Decode({&token, 1}, false)) : "null";
  return absl::StrCat("[", JsonFloat(logprob), ",", token, ",", text, "]");
}

void KeptSets::Add(const v1::Completion& delta, bool greedy) {
  if (delta.kept_counts().empty()) return;
  const auto& ids = greedy ? delta.token_ids() : delta.kept_token_ids();
  ids_.Append({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int32_t)});
  for (const int32_t count : delta.kept_counts()) {
    total_ += greedy ? 1 : count;
    AppendOffset();
  }
}

void KeptSets::Write(JsonObject& meta) const {
  if (total_ == 0) return;
  meta.AddText("top_p_token_ids", ids_.text()).AddText("top_p_token_offsets", offsets_.text());
}

void KeptSets::AppendOffset() {
  offsets_.Append({reinterpret_cast<const char*>(&total_), sizeof(total_)});
}

MetaInfo::MetaInfo(const Shape& shape, const Sample& sample, const Entries* input)
    : shape_(shape),
      sample_(sample),
      input_(input),
      first_route_(FirstRoute(shape, std::ssize(sample.prompt().token_ids))),
      output_(shape),
      routes_(Routes(shape, first_route_)) {}

void MetaInfo::Add(const v1::Completion& delta) {
  if (shape_.logprobs) output_.Add(delta);
  kept_.Add(delta, IsGreedy(shape_.sampling->temperature()));
  if (shape_.routes) routes_.Append(SpanOf(delta.routed_experts()));
}

absl::Cord MetaInfo::text(bool with_routes) const {
  const Prompt& prompt = sample_.prompt();
  JsonObject meta;
  meta.Add("id", shape_.id)
      .Add("finish_reason", FinishReason())
      .Add("prompt_tokens", prompt.token_ids.size())
      .Add("completion_tokens", sample_.tokens())
      .Add("cached_tokens", prompt.cached_tokens);
  const Json spans = sample_.WeightSpans();
  if (!spans.empty()) meta.Add("weight_version", spans.back()["version"]);
  meta.Add("weight_versions", spans);
  if (!prompt.scored_by.is_null()) meta.Add("prompt_logprobs_weights", prompt.scored_by);
  if (shape_.logprobs) {
    if (input_ != nullptr) input_->Write("input_token_logprobs", "input_top_logprobs", meta);
    output_.Write("output_token_logprobs", "output_top_logprobs", meta);
    meta.Add("output_token_logprobs_length", sample_.tokens());
  }
  kept_.Write(meta);
  if (shape_.model->speculation.tokens > 0 && sample_.finished()) WriteSpeculation(sample_, meta);
  if (const absl::Cord routes = with_routes ? routes_.text() : absl::Cord(); !routes.empty()) {
    meta.AddText("routed_experts", routes);
    if (first_route_ > 0) meta.Add("routed_experts_start_len", first_route_);  // slime reads it
  }
  return meta.text();
}

Json MetaInfo::FinishReason() const {
  const std::string& type = sample_.finish_reason();
  if (type.empty()) return nullptr;
  if (type == "length") return {{"type", type}, {"length", sample_.tokens()}};
  if (type == "abort") return {{"type", type}, {"message", "Aborted"}};
  const v1::SamplingParams& sampling = *shape_.sampling;
  std::optional<int32_t> token = sample_.StopToken(SpanOf(sampling.stop_token_ids()));
  if (!token && !sampling.ignore_eos()) token = sample_.StopToken(shape_.model->spec.eos_token_ids);
  return {{"type", type}, {"matched", token ? Json(*token) : Json(sample_.stop_string())}};
}

}  // namespace lockstep::http::sglang
