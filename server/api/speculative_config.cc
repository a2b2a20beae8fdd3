#include "server/api/speculative_config.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "loaders/config.h"

namespace lockstep {
namespace {

using DraftMethod = SpeculationOptions::Method;

constexpr std::string_view kReadKeys[] = {
    "method", "num_speculative_tokens", "adaptive", "prompt_lookup_min", "prompt_lookup_max",
    "model",  "rejection_sample_method"};

// These choose among vLLM's ways to run a drafter, and none can change a sample here.
constexpr std::string_view kIgnoredKeys[] = {
    "attention_backend",   "disable_by_batch_size",      "disable_padded_drafter_batch",
    "draft_sample_method", "draft_tensor_parallel_size", "enforce_eager",
    "moe_backend",         "use_local_argmax_reduction"};

bool MeansNgram(std::string_view name) {
  return name == "ngram" || name == "[ngram]" || name == "ngram_gpu";
}

DraftMethod ReadMethod(const Config& config) {
  // Without a method, vLLM infers one from the model.
  const std::string name = config.Text("method", config.Text("model", ""));
  const bool is_mtp = config.Has("method") && (name == "mtp" || name.ends_with("_mtp"));
  if (!is_mtp && !MeansNgram(name)) {
    config.Refuse("method", R"(expected "ngram", or "mtp" for a checkpoint that has that head. )"
                            "Separate draft models are not served");
  }
  if (config.Has("model") && (is_mtp || !MeansNgram(config.Text("model")))) {
    config.Refuse("model", "leave it out, since drafts come from the text or from --model's head");
  }
  return is_mtp ? DraftMethod::kMtp : DraftMethod::kNgram;
}

std::optional<int> ReadUpTo(const Config& config, const char* key, int most) {
  if (!config.Has(key)) return std::nullopt;
  const int value = config.Size(key);
  if (value > most) config.Refuse(key, absl::StrCat("the limit is ", most));
  return value;
}

void ReadLookup(const Config& config, SpeculationOptions& options) {
  constexpr int kLongest = SpeculationOptions::kLongestNgram;
  const std::optional<int> shortest = ReadUpTo(config, "prompt_lookup_min", kLongest);
  const std::optional<int> longest = ReadUpTo(config, "prompt_lookup_max", kLongest);
  // As in vLLM, one that is given alone stands for both.
  options.shortest_ngram = shortest.value_or(longest.value_or(options.shortest_ngram));
  options.longest_ngram = longest.value_or(shortest.value_or(options.longest_ngram));
  if (options.shortest_ngram > options.longest_ngram) {
    config.Refuse("prompt_lookup_min",
                  absl::StrFormat("expected at most prompt_lookup_max, %d", options.longest_ngram));
  }
}

void RefuseTheRest(const Config& config) {
  if (config.Text("rejection_sample_method", "standard") != "standard") {
    config.Refuse("rejection_sample_method",
                  "leave it out, since a draft is accepted only if it equals the sampled token");
  }
  for (const std::string& key : config.Keys()) {
    if (!config.Has(key) || std::ranges::count(kReadKeys, key) > 0 ||
        std::ranges::count(kIgnoredKeys, key) > 0) {
      continue;
    }
    config.Refuse(key,
                  "leave it out; the keys are method, num_speculative_tokens, adaptive, "
                  "prompt_lookup_min and prompt_lookup_max");
  }
}

}  // namespace

absl::StatusOr<SpeculationOptions> ParseSpeculativeConfig(std::string_view json) {
  const absl::StatusOr<Config> parsed = Config::Parse(json, "--speculative-config");
  if (!parsed.ok()) {
    return Invalid(R"(%s; expected JSON such as {"method": "ngram", "num_speculative_tokens": 4})",
                   parsed.status().message());
  }
  const Config& config = *parsed;
  SpeculationOptions options{.method = ReadMethod(config)};
  RefuseTheRest(config);
  constexpr const char* kTokens = "num_speculative_tokens";
  options.tokens = ReadUpTo(config, kTokens, SpeculationOptions::kMostTokens).value_or(1);
  options.adaptive = config.Flag("adaptive", options.adaptive);
  if (options.method == DraftMethod::kNgram) {
    if (!config.Has(kTokens)) config.Refuse(kTokens, "ngram needs it; 4 is a good start");
    ReadLookup(config, options);
  }
  LS_RETURN_IF_ERROR(config.status());
  return options;
}

std::string DescribeSpeculation(const SpeculationOptions& options) {
  if (options.method == DraftMethod::kNone) return "none";
  std::string json =
      absl::StrFormat(R"({"method": "%s", "num_speculative_tokens": %d, "adaptive": %s)",
                      NameOf(options.method), options.tokens, options.adaptive ? "true" : "false");
  if (options.method == DraftMethod::kNgram) {
    absl::StrAppendFormat(&json, R"(, "prompt_lookup_min": %d, "prompt_lookup_max": %d)",
                          options.shortest_ngram, options.longest_ngram);
  }
  return json + "}";
}

const char* NameOf(SpeculationOptions::Method method) {
  constexpr const char* kNames[] = {"none", "ngram", "mtp"};
  return kNames[static_cast<int>(method)];
}

}  // namespace lockstep
