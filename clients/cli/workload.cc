#include "clients/cli/workload.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "clients/cli/prompts_file.h"

namespace lockstep::cli {

absl::StatusOr<Traffic> Traffic::For(const Workload& load, const Client& client,
                                     const v1::ServerInfo& info) {
  if (!load.prompts_file.empty()) {
    LS_ASSIGN_OR_RETURN(auto prompts, ReadPrompts(client, {.path = load.prompts_file,
                                                           .chat = load.chat,
                                                           .most_prompts = load.groups,
                                                           .max_model_len = info.max_model_len()}));
    return Traffic(load, info, std::move(prompts));
  }
  if (load.shared_tokens > load.prompt_tokens) {
    return Invalid("--shared-tokens is %d, more than --prompt-tokens, %d", load.shared_tokens,
                   load.prompt_tokens);
  }
  if (load.prompt_tokens >= info.max_model_len()) {
    return Invalid("--prompt-tokens is %d, which leaves no room in max_model_len, %d",
                   load.prompt_tokens, info.max_model_len());
  }
  return Traffic(load, info, {});
}

Traffic::Traffic(const Workload& load, const v1::ServerInfo& info,
                 std::vector<std::vector<int32_t>> given_prompts)
    : load_(&load),
      max_model_len_(info.max_model_len()),
      given_prompts_(std::move(given_prompts)),
      random_(load.sampling.has_seed() ? load.sampling.seed() : std::random_device()()),
      token_(0, info.vocab_size() - 1),
      prompt_(load.prompt_tokens) {
  std::generate_n(prompt_.begin(), load.shared_tokens, [&] { return token_(random_); });
}

v1::GenerateRequest Traffic::Next() {
  if (made_ % load_->group_size == 0) NextPrompt();
  made_ += samples_per_request();
  const double length = load_->output_tokens * std::exp(load_->spread * normal_(random_));
  const auto room = static_cast<double>(max_model_len_ - std::ssize(prompt_));

  v1::GenerateRequest request;
  request.mutable_prompt_token_ids()->Assign(prompt_.begin(), prompt_.end());
  v1::SamplingParams& sampling = *request.mutable_sampling() = load_->sampling;
  sampling.set_max_tokens(static_cast<int>(std::clamp(std::round(length), 1.0, room)));
  sampling.set_n(samples_per_request());
  sampling.set_seed(random_());
  // Past its end a real reply tends to repeat itself, which would flatter any drafter.
  if (given_prompts_.empty()) sampling.set_ignore_eos(true);
  return request;
}

void Traffic::NextPrompt() {
  if (given_prompts_.empty()) {
    std::generate(prompt_.begin() + load_->shared_tokens, prompt_.end(),
                  [&] { return token_(random_); });
  } else {
    prompt_ = given_prompts_[made_ / load_->group_size % std::ssize(given_prompts_)];
  }
  prompt_tokens_ += std::ssize(prompt_);
}

}  // namespace lockstep::cli
