// What `lockstep bench` sends, and how it makes the requests.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "clients/cli/client.h"

namespace lockstep::cli {

// Rollout-shaped traffic: groups of samples that share a prompt.
struct Workload {
  int groups = 16;
  int group_size = 8;
  std::string prompts_file;  // empty for random tokens, which the next two describe
  int prompt_tokens = 256;
  int shared_tokens = 0;    // how many of them all groups share
  bool chat = false;        // A text in the file is a user's message.
  int output_tokens = 128;  // the median
  float spread = 0.8f;      // the standard deviation of the output lengths' logarithm
  int concurrency = 256;    // samples in flight
  bool use_n = false;       // a group is one request, and its samples have one length
  v1::SamplingParams sampling;
};

// Makes the requests one at a time, so that a long run holds only those in flight. A copy makes the
// same ones.
class Traffic {
 public:
  // `load` must outlive it.
  static absl::StatusOr<Traffic> For(const Workload& load, const Client& client,
                                     const v1::ServerInfo& info);

  int samples_per_request() const { return load_->use_n ? load_->group_size : 1; }
  int64_t samples() const { return int64_t{load_->groups} * load_->group_size; }
  int64_t made() const { return made_; }                    // samples
  int64_t prompt_tokens() const { return prompt_tokens_; }  // so far, once for each group
  bool exhausted() const { return made_ == samples(); }

  v1::GenerateRequest Next();

 private:
  Traffic(const Workload& load, const v1::ServerInfo& info,
          std::vector<std::vector<int32_t>> given_prompts);

  void NextPrompt();

  const Workload* load_;
  int max_model_len_;
  std::vector<std::vector<int32_t>> given_prompts_;
  std::mt19937_64 random_;
  std::uniform_int_distribution<int32_t> token_;
  std::normal_distribution<double> normal_;
  std::vector<int32_t> prompt_;
  int64_t made_ = 0;
  int64_t prompt_tokens_ = 0;
};

}  // namespace lockstep::cli
