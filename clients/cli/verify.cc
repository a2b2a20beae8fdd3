#include <algorithm>
#include <bit>
#include <climits>
#include <future>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "base/status.h"
#include "clients/cli/commands.h"
#include "clients/cli/first_difference.h"
#include "runtime/spec/numerics.h"

namespace lockstep::cli {
namespace {

// Of unequal lengths, so that prefills and decodes meet in a step.
std::vector<Input> OwnPrompts(const v1::ServerInfo& info) {
  if (info.has_tokenizer()) {
    return {{"Once upon a time"},
            {"def greatest_common_divisor(a, b):"},
            {"Question: A train covers 180 km in two and a half hours. How fast is it?\nAnswer:"},
            {"Die Hauptstadt von Frankreich ist"}};
  }
  std::mt19937 random;
  std::vector<Input> prompts;
  for (const int length : {3, 8, 21, 13}) {
    std::vector<int32_t>& ids = prompts.emplace_back().token_ids;
    for (int i = 0; i < length; ++i) {
      ids.push_back(static_cast<int32_t>(random() % info.vocab_size()));
    }
  }
  return prompts;
}

// Bits can agree only if all of this does.
absl::Status CheckReplay(const v1::ServerInfo& server, const v1::ServerInfo& replay) {
  if (!server.instance_id().empty() && server.instance_id() == replay.instance_id()) {
    return Invalid("--replay names the server itself; give the address of a second daemon");
  }
  const absl::Status numerics =
      CompareNumerics({server.numerics(), "on the server"}, {replay.numerics(), "on the replay"});
  if (!numerics.ok()) {
    return Invalid("%s; give both the same config.json and precision", numerics.message());
  }
  if (server.arithmetic() == "unknown") {
    return Invalid("the server's arithmetic is unknown, so no replay has it; leave out --replay");
  }
  if (server.arithmetic() != replay.arithmetic()) {
    return Invalid(
        "the arithmetic is %s on the server and %s on the replay; start the replay with --device "
        "cpu --arithmetic %s",
        server.arithmetic(), replay.arithmetic(), server.arithmetic());
  }
  if (server.weight_hash() != replay.weight_hash()) {
    return Invalid(
        "weight_hash is %s on the server and %s on the replay; give both the same weights",
        Quoted(server.weight_hash()), Quoted(replay.weight_hash()));
  }
  return absl::OkStatus();
}

bool SameBits(float one, float other) {
  return std::bit_cast<uint32_t>(one) == std::bit_cast<uint32_t>(other);
}

// Compares the server's samples with the reference's scores. The two may be one daemon.
class Verifier {
 public:
  // The references must outlive it.
  Verifier(const Client& server, const Client& reference, const v1::ServerInfo& info,
           const v1::SamplingParams& sampling)
      : server_(server), reference_(reference), info_(info), sampling_(sampling) {}

  absl::Status ScoreAlone(const v1::GenerateResponse& response, const v1::Completion& sample) {
    if (sample.finish_reason() == "abort") {
      return absl::AbortedError("the daemon aborted a sample; verify again once it is serving");
    }
    for (const v1::WeightSpan& span : sample.weight_versions()) {
      LS_RETURN_IF_ERROR(CheckWeightsUnchanged(span.weight_hash(), info_.weight_hash()));
    }
    std::vector tokens(response.prompt_token_ids().begin(), response.prompt_token_ids().end());
    tokens.insert(tokens.end(), sample.token_ids().begin(), sample.token_ids().end());
    LS_ASSIGN_OR_RETURN(const v1::ScoreResponse scored, Score(reference_, tokens));

    const int prompt = response.prompt_token_ids_size(), skipped = prompt - 1;
    if (scored.logprobs_size() != skipped + sample.logprobs_size() ||
        scored.routed_experts_size() != sample.routed_experts_size()) {
      return absl::InternalError("Generate and Score returned different numbers of values");
    }
    int first = INT_MAX;  // of the positions that gave something else
    for (int i = 0; i < sample.logprobs_size(); ++i) {
      if (SameBits(sample.logprobs(i), scored.logprobs(skipped + i))) continue;
      ++differing_logprobs_;
      first = std::min(first, skipped + i);
    }
    for (int i = 0; i < sample.routed_experts_size(); ++i) {
      if (sample.routed_experts(i) == scored.routed_experts(i)) continue;
      ++differing_routes_;
      first = std::min(first, i / (info_.moe_layers() * info_.experts_per_token()));
    }
    ++samples_;
    logprobs_ += sample.logprobs_size();
    routes_ += sample.routed_experts_size();
    if (first != INT_MAX && (suspect_.empty() || first + 2 < std::ssize(suspect_))) {
      suspect_.assign(tokens.begin(), tokens.begin() + first + 2);
      decoded_ = std::max(first + 1 - prompt, 0);
    }
    return absl::OkStatus();
  }

  bool agrees() const { return suspect_.empty(); }

  // Of a sample that differs. The cheapest explanation is tried first.
  absl::Status FindFirstDifference() {
    const auto inputs = std::span(suspect_).first(suspect_.size() - 1);
    const auto compare_traces = [&](int decode_tokens) {
      return FirstDifference(server_, reference_, inputs, decode_tokens, info_.weight_hash());
    };
    LS_ASSIGN_OR_RETURN(difference_, compare_traces(0));
    if (!difference_ && decoded_ > 0) {
      LS_ASSIGN_OR_RETURN(difference_, compare_traces(decoded_));
      decode_only_ = difference_.has_value();
    }
    if (difference_) return absl::OkStatus();

    // A trace ends with the logits.
    LS_ASSIGN_OR_RETURN(const v1::ScoreResponse actual, Score(server_, suspect_));
    LS_ASSIGN_OR_RETURN(const v1::ScoreResponse expected, Score(reference_, suspect_));
    const auto& logprobs = actual.logprobs();
    const auto at = std::ranges::mismatch(logprobs, expected.logprobs(), SameBits).in1;
    if (at != logprobs.end()) {
      difference_ = {"head.logprob", static_cast<int>(at - logprobs.begin())};
    }
    return absl::OkStatus();
  }

  void PrintJson() const {
    nlohmann::ordered_json json = {{"samples", samples_},
                                   {"logprobs", logprobs_},
                                   {"differing_logprobs", differing_logprobs_},
                                   {"routes", routes_},
                                   {"differing_routes", differing_routes_}};
    if (!agrees()) {
      json["token_ids"] = suspect_;
      json["first_difference"] = nullptr;
    }
    if (difference_) {
      const std::optional<int> layer = difference_->layer();
      json["first_difference"] = {{"layer", layer ? nlohmann::ordered_json(*layer) : nullptr},
                                  {"name", difference_->name},
                                  {"position", difference_->position},
                                  {"decode_only", decode_only_}};
    }
    absl::PrintF("%s\n", json.dump());
  }

  void PrintText() const {
    absl::PrintF("%d samples, generated in one batch and then scored alone%s\n", samples_,
                 &reference_ != &server_ ? " on the replay" : "");
    absl::PrintF("%d of %d log-probs differ in any bit\n", differing_logprobs_, logprobs_);
    if (routes_ > 0) absl::PrintF("%d of %d routed experts differ\n", differing_routes_, routes_);
    if (difference_) {
      absl::PrintF("The first value that differs is %s at position %d%s.\n", difference_->name,
                   difference_->position,
                   decode_only_ ? ", and only when the server decodes one token at a time" : "");
    } else if (!agrees()) {
      absl::PrintF(
          "A sample differs at position %d, but no traced value does when it is computed again, as "
          "a prompt or one token at a time. So the fault needs the batch, a CUDA graph, the prefix "
          "cache or the sampler, or it does not repeat.\n",
          suspect_.size() - 2);
    }
  }

 private:
  absl::StatusOr<v1::ScoreResponse> Score(const Client& client,
                                          const std::vector<int32_t>& tokens) const {
    v1::ScoreRequest request;
    request.mutable_token_ids()->Assign(tokens.begin(), tokens.end());
    if (sampling_.has_temperature()) request.set_temperature(sampling_.temperature());
    request.set_return_routed_experts(true);
    LS_ASSIGN_OR_RETURN(v1::ScoreResponse scored, client.Score(request));
    if (tokens.size() > 1) {  // One token needs no weights.
      LS_RETURN_IF_ERROR(CheckWeightsUnchanged(scored.weight_hash(), info_.weight_hash()));
    }
    return scored;
  }

  const Client& server_;
  const Client& reference_;
  const v1::ServerInfo& info_;
  const v1::SamplingParams& sampling_;

  int64_t samples_ = 0;
  int64_t logprobs_ = 0, differing_logprobs_ = 0;
  int64_t routes_ = 0, differing_routes_ = 0;
  // The shortest start of a sample that differs: the inputs, and the token that the last one gave.
  std::vector<int32_t> suspect_;
  int decoded_ = 0;  // of those inputs
  std::optional<Difference> difference_;
  bool decode_only_ = false;
};

}  // namespace

absl::Status Verify(const Client& client, const std::optional<Endpoint>& replay,
                    const Input& prompt, const v1::SamplingParams& sampling, Format format) {
  LS_ASSIGN_OR_RETURN(const v1::ServerInfo info, client.Info());
  std::optional<Client> replayer;
  if (replay) {
    LS_ASSIGN_OR_RETURN(replayer, Client::Connect(*replay));
    const absl::StatusOr<v1::ServerInfo> replay_info = replayer->Info();
    LS_RETURN_IF_ERROR(WithContext(replay_info.status(), "--replay"));
    LS_RETURN_IF_ERROR(CheckReplay(info, *replay_info));
  }

  std::vector<std::future<absl::StatusOr<v1::GenerateResponse>>> batch;
  for (const Input& input : prompt.empty() ? OwnPrompts(info) : std::vector{prompt}) {
    v1::GenerateRequest request;
    input.Into(request);
    *request.mutable_sampling() = sampling;
    request.set_return_routed_experts(true);
    batch.push_back(
        std::async(std::launch::async, [&client, request] { return client.Generate(request); }));
  }
  for (const auto& pending : batch) pending.wait();

  Verifier verifier(client, replayer ? *replayer : client, info, sampling);
  for (auto& pending : batch) {
    LS_ASSIGN_OR_RETURN(const v1::GenerateResponse response, pending.get());
    for (const v1::Completion& sample : response.completions()) {
      LS_RETURN_IF_ERROR(verifier.ScoreAlone(response, sample));
    }
  }
  const std::string verdict =
      replay ? "the server and the replay disagree" : "Generate and Score disagree";
  if (!verifier.agrees()) {
    LS_RETURN_IF_ERROR(
        WithContext(verifier.FindFirstDifference(), verdict + ", and tracing failed"));
  }
  format == Format::kJson ? verifier.PrintJson() : verifier.PrintText();
  return verifier.agrees() ? absl::OkStatus() : absl::DataLossError(verdict);
}

}  // namespace lockstep::cli
