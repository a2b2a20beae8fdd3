#include <bit>
#include <future>
#include <random>

#include "base/status.h"
#include "clients/cli/commands.h"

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

struct Tally {
  int64_t samples = 0;
  int64_t logprobs = 0;
  int64_t differing_logprobs = 0;
  int64_t routes = 0;
  int64_t differing_routes = 0;
};

absl::Status ScoreAlone(const Client& client, const v1::GenerateResponse& response,
                        const v1::Completion& sample, const v1::SamplingParams& sampling,
                        Tally& tally) {
  v1::ScoreRequest request;
  *request.mutable_token_ids() = response.prompt_token_ids();
  request.mutable_token_ids()->MergeFrom(sample.token_ids());
  if (sampling.has_temperature()) request.set_temperature(sampling.temperature());
  request.set_return_routed_experts(true);
  LS_ASSIGN_OR_RETURN(const v1::ScoreResponse scored, client.Score(request));

  const int skipped = response.prompt_token_ids_size() - 1;
  if (scored.logprobs_size() != skipped + sample.logprobs_size() ||
      scored.routed_experts_size() != sample.routed_experts_size()) {
    return absl::InternalError("Generate and Score returned different numbers of values");
  }
  for (int i = 0; i < sample.logprobs_size(); ++i) {
    tally.differing_logprobs += std::bit_cast<uint32_t>(sample.logprobs(i)) !=
                                std::bit_cast<uint32_t>(scored.logprobs(skipped + i));
  }
  for (int i = 0; i < sample.routed_experts_size(); ++i) {
    tally.differing_routes += sample.routed_experts(i) != scored.routed_experts(i);
  }
  ++tally.samples;
  tally.logprobs += sample.logprobs_size();
  tally.routes += sample.routed_experts_size();
  return absl::OkStatus();
}

}  // namespace

absl::Status Verify(const Client& client, const Input& prompt, const v1::SamplingParams& sampling,
                    Format format) {
  LS_ASSIGN_OR_RETURN(const v1::ServerInfo info, client.Info());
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

  Tally tally;
  for (auto& pending : batch) {
    LS_ASSIGN_OR_RETURN(const v1::GenerateResponse response, pending.get());
    for (const v1::Completion& sample : response.completions()) {
      LS_RETURN_IF_ERROR(ScoreAlone(client, response, sample, sampling, tally));
    }
  }

  if (format == Format::kJson) {
    absl::PrintF(
        R"({"samples":%d,"logprobs":%d,"differing_logprobs":%d,"routes":%d,"differing_routes":%d})"
        "\n",
        tally.samples, tally.logprobs, tally.differing_logprobs, tally.routes,
        tally.differing_routes);
  } else {
    absl::PrintF("%d samples, generated in one batch and then scored alone\n", tally.samples);
    absl::PrintF("%d of %d log-probs differ in any bit\n", tally.differing_logprobs,
                 tally.logprobs);
    if (tally.routes > 0) {
      absl::PrintF("%d of %d routed experts differ\n", tally.differing_routes, tally.routes);
    }
  }
  if (tally.differing_logprobs + tally.differing_routes == 0) return absl::OkStatus();
  return absl::DataLossError("Generate and Score disagree");
}

}  // namespace lockstep::cli
