// The subcommands. Each prints its result on standard output, for people or as one line of JSON.
#pragma once

#include <optional>

#include "clients/cli/client.h"
#include "clients/cli/workload.h"

namespace lockstep::cli {

enum class Format : uint8_t { kText, kJson };

// Text or token ids. The server refuses both together.
struct Input {
  std::string text;
  std::vector<int32_t> token_ids;

  bool empty() const { return text.empty() && token_ids.empty(); }
  void Into(v1::GenerateRequest& request) const {
    request.set_prompt(text);
    request.mutable_prompt_token_ids()->Assign(token_ids.begin(), token_ids.end());
  }
};

// How `generate --chat` makes a chat of its text, which is the user's message.
struct ChatInput {
  std::optional<std::string> system;
  std::string template_kwargs;  // JSON, or empty
};

absl::Status Info(const Client& client, Format format);
absl::Status Generate(const Client& client, const Input& prompt, v1::GenerateRequest request,
                      Format format);
absl::Status GenerateChat(const Client& client, const std::string& text, const ChatInput& input,
                          const v1::GenerateRequest& request, Format format);
absl::Status Score(const Client& client, const Input& input, v1::ScoreRequest request,
                   Format format);

// Samples a batch, scores each sample alone, and fails if any log-prob or route differs. It then
// looks for the first value that does. A `replay` is another daemon, which does the scoring.
// Without a prompt it uses several of its own.
absl::Status Verify(const Client& client, const std::optional<Endpoint>& replay,
                    const Input& prompt, const v1::SamplingParams& sampling, Format format);

// Prints throughput and latency percentiles, and the acceptance of drafts if the daemon makes any.
absl::Status Bench(const Client& client, const Workload& workload, Format format);
// Times one batch without and with speculation, A B B A in each round. Fails if any token or
// log-prob differs between two runs.
absl::Status CompareSpeculation(const Client& client, const Workload& workload, int rounds,
                                Format format);

}  // namespace lockstep::cli
