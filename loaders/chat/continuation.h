// transformers' continue_final_message. A tag is added to the last message's text, and what the
// template makes of the chat is cut at that tag.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "absl/status/statusor.h"

namespace lockstep {

class Continuation {
 public:
  // `messages` must be a list of objects, and not empty.
  static absl::StatusOr<Continuation> Mark(nlohmann::ordered_json messages);

  // These are to be rendered.
  const nlohmann::ordered_json& messages() const { return messages_; }

  absl::StatusOr<std::string> Cut(std::string rendered) const;

 private:
  nlohmann::ordered_json messages_;
  std::string text_;  // of the last message, without the tag
};

}  // namespace lockstep
