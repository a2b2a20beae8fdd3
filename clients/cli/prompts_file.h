// A file of prompts, one on each line. If its name ends in .jsonl, each line is an object whose
// "prompt" or "messages" is a text or a list of messages. Blank lines, a byte-order mark and CRLF
// line ends change nothing.
#pragma once

#include <string>
#include <vector>

#include "clients/cli/client.h"

namespace lockstep::cli {

struct PromptsFile {
  std::string path;
  bool chat = false;      // A text is a user's message, for the model's chat template.
  int most_prompts = 0;   // Later lines are not read.
  int max_model_len = 0;  // which each must leave room in
};

// One or more prompts, which the daemon has tokenised. An error names the file and the line.
absl::StatusOr<std::vector<std::vector<int32_t>>> ReadPrompts(const Client& client,
                                                              const PromptsFile& file);

}  // namespace lockstep::cli
